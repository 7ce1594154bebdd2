"""The names, dtypes and shapes of large models' checkpoints, and how simulated ranks hold them."""

from collections.abc import Sequence
from itertools import pairwise

from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import aligned
from checkpoint_engine.layout.holdings import Holdings, Kind
from checkpoint_engine.layout.shares import deal_runs
from checkpoint_engine.layout.transfers import Topology

Model = dict[str, Kind]
_Linears = dict[str, tuple[int, int]]


def llama_70b() -> Model:
    return _decoder(128_256, 8192, [_attention(8192, 8192, 1024) | _mlp("mlp", 8192, 28_672)] * 80, fp8=False)


def qwen3_235b() -> Model:
    return _decoder(151_936, 4096, [_attention(4096, 8192, 512) | _experts(4096, 1536, 128)] * 94, fp8=False)


def deepseek_v3() -> Model:
    return _latent_mixture(129_280, heads=128, experts=256, dense_layers=3, sparse_layers=58)


def kimi_k2(scale: float = 1) -> Model:
    return _latent_mixture(163_840, heads=64, experts=384, dense_layers=1, sparse_layers=max(1, round(60 * scale)))


def _latent_mixture(vocabulary: int, heads: int, experts: int, dense_layers: int, sparse_layers: int) -> Model:
    attention = {
        "self_attn.q_a_proj": (1536, 7168),
        "self_attn.q_b_proj": (heads * 192, 1536),
        "self_attn.kv_a_proj_with_mqa": (576, 7168),
        "self_attn.kv_b_proj": (heads * 256, 512),
        "self_attn.o_proj": (7168, heads * 128),
    }
    dense = attention | _mlp("mlp", 7168, 18_432)
    sparse = attention | _mlp("mlp.shared_experts", 7168, 2048) | _experts(7168, 2048, experts)
    return _decoder(vocabulary, 7168, [dense] * dense_layers + [sparse] * sparse_layers, fp8=True)


def _attention(hidden: int, queries: int, keys: int) -> _Linears:
    shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    return {f"self_attn.{name}_proj": shape for name, shape in shapes.items()}


def _mlp(at: str, hidden: int, inner: int) -> _Linears:
    return {f"{at}.gate_proj": (inner, hidden), f"{at}.up_proj": (inner, hidden), f"{at}.down_proj": (hidden, inner)}


def _experts(hidden: int, inner: int, count: int) -> _Linears:
    each = (_mlp(f"mlp.experts.{expert}", hidden, inner) for expert in range(count))
    return {name: shape for linears in each for name, shape in linears.items()} | {"mlp.gate": (count, hidden)}


def _decoder(vocabulary: int, hidden: int, layers: Sequence[_Linears], fp8: bool) -> Model:
    """With `fp8`, each projection has a scale for every block of 128 by 128, and each router a bias, as in DeepSeek-V3."""
    model: Model = {}

    def add(name: str, dtype: str, *shape: int) -> None:
        model[name] = Kind.whole(dtypes.CODE_BY_NAME[dtype], shape)

    add("model.embed_tokens.weight", "BF16", vocabulary, hidden)
    for number, linears in enumerate(layers):
        at = f"model.layers.{number}"
        for name in ("input_layernorm", "post_attention_layernorm"):
            add(f"{at}.{name}.weight", "BF16", hidden)
        for name, (rows, columns) in linears.items():
            quantised = fp8 and name != "mlp.gate"
            add(f"{at}.{name}.weight", "F8_E4M3" if quantised else "BF16", rows, columns)
            if quantised:
                add(f"{at}.{name}.weight_scale_inv", "F32", -(-rows // 128), -(-columns // 128))
            elif fp8:
                add(f"{at}.{name}.e_score_correction_bias", "F32", rows)
    add("lm_head.weight", "BF16", vocabulary, hidden)
    return model


def cluster_of(ranks: int) -> Topology:
    """Hosts of eight GPUs."""
    return Topology([str(rank // 8) for rank in range(ranks)], broadcast_knows_hosts=True)


def from_folder(model: Model, ranks: int) -> list[int]:
    """Each tensor's holder, when all ranks name one folder."""
    holders: list[int] = deal_runs(list(model), [kind.nbytes for kind in model.values()], ranks).tolist()
    return holders


def held(model: Model, holders: Sequence[int | None], ranks: int) -> list[Holdings]:
    """Each rank's holdings. A tensor whose holder is None is cut into rows among all ranks, as FSDP does."""
    holdings, used = [Holdings(segments=1) for _ in range(ranks)], [0] * ranks
    shards: dict[Kind, dict[int, Kind]] = {}
    for (name, kind), holder in zip(model.items(), holders, strict=True):
        if holder is None and kind not in shards:
            cuts = enumerate(pairwise(kind.shape[0] * rank // ranks for rank in range(ranks + 1)))
            shards[kind] = {
                rank: kind._replace(start=(low, *kind.start[1:]), size=(high - low, *kind.size[1:]))
                for rank, (low, high) in cuts
            }
        for rank, piece in (shards[kind] if holder is None else {holder: kind}).items():
            holdings[rank].add(name, holdings[rank].number(piece), 0, used[rank])
            used[rank] += aligned(piece.nbytes)
    return holdings

"""The referee's state machine, with no sockets: each row is what three ranks say, and all that they are told."""

import pytest

from checkpoint_engine.cluster.messages import Abort, Beat, Offer, Pulse, Result, Status, Verdict, Withdrawal
from checkpoint_engine.cluster.referee import VERDICT_S, Referee
from checkpoint_engine.errors import Failure

RANKS = (0, 1, 2)


def offer(rank, call=1, round=0, topic="gather", decisive=False):
    return rank, Offer(call=call, round=round, topic=topic, body=f"{rank}", decisive=decisive)


def offers(**where):
    return [offer(rank, **where) for rank in RANKS]


def status(rank, kind=None, call=1, worker=None):
    failure = kind and Failure(rank, "rank", kind, "step", "why")
    return rank, Status(call=call, step="step", failure=failure, worker=worker)


def beat(rank, call=1, progressed=False, dead=()):
    return rank, Beat(call=call, progressed=progressed, dead=list(dead))


def withdrawal(rank, call):
    return rank, Withdrawal(call=call, failure=Failure(rank, "rank", "error", "end", "why"))


def result(call=1, round=0, bodies=("0", "1", "2")):
    return Result(call=call, round=round, bodies=list(bodies))


def abort(call=1, stalled=False):
    return Abort(call=call, stalled=stalled)


def verdict(*causes, call=1, fatal=False, absent=()):
    """What counts of one. A cause is a rank and a kind of failure."""
    return call, list(causes), fatal, absent


def play(script, referee=None):
    """A number in the script lets so many seconds pass."""
    referee, now, told = referee or Referee(len(RANKS)), 100.0, []
    for event in script:
        if isinstance(event, tuple):
            told += referee.hear(*event, now)
        else:
            now += event
            told += referee.rule(now)
    return told


def brief(message):
    if not isinstance(message, Verdict):
        return message
    return message.call, [(failure.rank, failure.kind) for failure in message.failures], message.fatal, message.absent


GIVEN_UP = [offer(0), offer(1), status(0, "stalled"), status(1), VERDICT_S]
RANK_2_ABSENT = [abort(stalled=True), verdict((2, "timeout"), absent=(2,))]

TABLE = {
    "a round waits for every rank": ([offer(0), offer(2), 3600], []),
    "bodies come in rank order": ([offer(2), offer(0), offer(1)], [result()]),
    "a rank's second offer is not another rank's": ([offer(0), offer(0), offer(1)], []),
    "offers of different calls never meet": ([offer(0, call=2), offer(1), offer(2)], []),
    "rounds follow each other": ([*offers(), *offers(round=1)], [result(), result(round=1)]),
    "a decisive offer closes a round, once": (
        [offer(0), offer(2, decisive=True), offer(1, decisive=True)],
        [result(bodies=("0", None, "2"))],
    ),
    "different topics are a disagreement": (
        [offer(0), offer(1, topic="update"), *map(status, RANKS)],
        [abort(), verdict((1, "disagreement"))],
    ),
    "an aborted call closes no round": ([offer(0), offer(1), status(0, "error"), offer(2)], [abort()]),
    "the verdict comes as soon as all have answered, and the next call works": (
        [status(1, "error"), status(0), status(2), *offers(call=2)],
        [abort(), verdict((1, "error")), result(call=2)],
    ),
    "the verdict waits for the rest": ([status(1, "error"), status(0), VERDICT_S / 2], [abort()]),
    "silence is not blamed where there is a cause": ([status(1, "error"), VERDICT_S], [abort(), verdict((1, "error"))]),
    "symptoms are left out": (
        [status(0, "network"), status(1, "stalled"), status(2, "error")],
        [abort(), verdict((2, "error"))],
    ),
    "symptoms are told if there is nothing else": (
        [status(0, "stalled"), status(1, "network"), status(2)],
        [abort(stalled=True), verdict((1, "network"), (0, "stalled"))],
    ),
    "the most telling cause comes first": (
        [status(0, "timeout"), status(1, "error"), status(2, "died")],
        [abort(), verdict((2, "died"), (1, "error"), (0, "timeout"))],
    ),
    "a rank that is waited for in vain is absent": (GIVEN_UP, RANK_2_ABSENT),
    "its late offer does not join the next call": (
        [*GIVEN_UP, offer(0, call=2), offer(1, call=2), offer(2), status(2), 3600],
        RANK_2_ABSENT,
    ),
    "it can take part in the next call": (
        [*GIVEN_UP, offer(2), status(2), withdrawal(2, call=1), *offers(call=2)],
        [*RANK_2_ABSENT, result(call=2)],
    ),
    "its absence is not held against it": (
        [*GIVEN_UP, status(0, "error", call=2), status(1, call=2), status(2, call=2)],
        [*RANK_2_ABSENT, abort(call=2), verdict((0, "error"), call=2)],
    ),
    "a death is fatal, and the dead are not waited for": (
        [beat(0, dead=[2]), status(0), status(1)],
        [abort(), verdict((2, "died"), fatal=True)],
    ),
    "after a death the silent get less time, and no blame": (
        [beat(0, dead=[2]), status(0, "stalled"), VERDICT_S / 2],
        [abort(), verdict((2, "died"), fatal=True)],
    ),
    "a death fails later calls too": (
        [beat(0, dead=[1, 2]), status(0), beat(0, call=2), status(0, call=2)],
        [
            *(abort(), verdict((1, "died"), (2, "died"), fatal=True)),
            *(abort(call=2), verdict((1, "died"), (2, "died"), call=2, fatal=True)),
        ],
    ),
    "a rank that says why and exits is known by its reason": (
        [status(2, "error"), beat(0, dead=[2]), status(0), status(1)],
        [abort(), verdict((2, "error"), fatal=True)],
    ),
    "a withdrawal answers for the rest of its sequence, and no further": (
        [withdrawal(2, call=9), offer(0, call=9), status(0, call=9), status(1, call=9), *offers(call=10)],
        [abort(call=9), verdict((2, "error"), call=9), result(call=10)],
    ),
    "pulses sum up progress, and are spaced out": (
        [beat(0, progressed=True), beat(1, progressed=True), beat(2), 1, beat(2)],
        [Pulse(progress=1), Pulse(progress=2)],
    ),
}


@pytest.mark.parametrize(("script", "expected"), TABLE.values(), ids=TABLE)
def test_table(script, expected):
    assert list(map(brief, play(script))) == expected


def test_a_verdict_has_the_workers_of_those_that_answered():
    told = play([status(0, "error", worker="partly written"), status(1, worker="untouched"), status(2)])
    assert told[-1].workers == {0: "partly written", 1: "untouched"}


def test_a_lost_connection_is_a_death_and_the_referee_deliberates_only_until_it_has_ruled():
    referee = Referee(len(RANKS))
    referee.lose(1)
    assert not referee.deliberating
    assert (play([beat(0), status(0)], referee), referee.deliberating) == ([abort()], True)
    assert list(map(brief, play([status(2)], referee))) == [verdict((1, "died"), fatal=True)]
    assert not referee.deliberating

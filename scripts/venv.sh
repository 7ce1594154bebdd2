# Sourced by the other scripts, from the repository's root. Makes .venv if needed, and activates it.
# $1: the extras to install.

[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
# shellcheck disable=SC1091
source .venv/bin/activate

stamp=".venv/installed-$1"
if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing into .venv ..." >&2
    pip install --quiet torch==2.13.0
    # CuPy must be built for the same major release of CUDA as torch.
    cupy=$(python -c 'import torch; print(",cuda" + torch.version.cuda.split(".")[0] if torch.cuda.is_available() else "")' 2>/dev/null)
    pip install --quiet torch==2.13.0 --editable ".[$1$cupy]"
    cp pyproject.toml "$stamp"
fi

# The tests and the demo start many processes, each of which would compile torch anew.
unset PYTHONDONTWRITEBYTECODE

# Sourced by the scripts that run a command beside a real engine or trainer, from the repository's root.
# Their venvs are kept in the user's cache folder, and all checkouts share them.

unset PYTHONDONTWRITEBYTECODE # Without cached bytecode, each server takes minutes to start.

# cached_venv NAME PINS: sets $venv, and builds it from tests/NAME/requirements.txt unless it is there.
# PINS are the packages that the caller's function `complete_venv` then adds. A change to either gives a new venv.
cached_venv() {
    local python=${PYTHON:-python3} cache=${XDG_CACHE_HOME:-$HOME/.cache}/checkpoint-engine
    venv=$cache/$1-$({ echo "$2"; "$python" -VV; cat "tests/$1/requirements.txt"; } | sha256sum | cut -c1-12)
    mkdir -p "$cache"
    (
        flock 9
        if [ ! -e "$venv/complete" ]; then
            echo "Building $venv" >&2
            "$python" -m venv --clear "$venv"
            pip_install -r "tests/$1/requirements.txt"
            complete_venv
            touch "$venv/complete"
        fi
    ) 9>"$venv.lock"
}

# Only what is imported gets compiled.
pip_install() {
    "$venv/bin/pip" install --quiet --disable-pip-version-check --no-compile "$@"
}

# Multimodal models import torchvision. This module of it fails to import beside a torch without CUDA.
mend_torchvision() {
    : >"$(echo "$venv"/lib/*/site-packages/torchvision)/_meta_registrations.py"
}

# Sets $package to a temporary folder with this checkout's metadata, in which an engine finds the entry points.
install_checkout() {
    package=$(mktemp -d)
    trap 'rm -rf "$package"' EXIT
    pip_install --no-deps --no-build-isolation --target "$package" .
}

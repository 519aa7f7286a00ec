#!/usr/bin/env bash
# ./run.sh runs the demo, ./run.sh test the tests, and ./run.sh ARGS runs fl-debias ARGS.
# The first call creates .venv and installs the project into it.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

install() {
  local stamp=$venv/.installed$1
  cmp -s "$root/pyproject.toml" "$stamp" && return
  if [ ! -x "$venv/bin/pip" ]; then
    local python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
      echo "fl-debias needs Python 3.11 or newer. Set PYTHON to one." >&2
      exit 2
    }
    "$python" -m venv "$venv"
  fi
  echo "Installing into $venv (PyTorch is large, so this takes a few minutes) ..." >&2
  "$venv/bin/pip" install --quiet --editable "$root$1"
  cp "$root/pyproject.toml" "$stamp"
}

if [ "${1:-}" = test ]; then
  install "[test]"
  cd "$root"
  # The tests start many processes, and Python may be set to keep no bytecode of its own accord.
  "$venv/bin/python" -m compileall -q bise_pruning clients fl_debias strategies
  exec "$venv/bin/python" -m pytest --numprocesses 2 --dist worksteal "${@:2}"
fi
install "[fast]"
[ $# -gt 0 ] || set -- run demo
exec "$venv/bin/fl-debias" "$@"

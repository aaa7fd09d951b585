# Sourced by the other scripts. It moves to the root of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

venv=$PWD/.venv
# The build has an environment of its own, so that PyTorch's CUDA packages never replace those of PyPI's nvcc.
tools=$PWD/build/tools
tree=build/tree
PATH=$PATH:$tools/bin

fail() {
  echo "error: $*" >&2
  exit 1
}

# stage NAME COMMAND... runs the command, and says how long it took.
stage() {
  local name=$1 start=$SECONDS
  shift
  echo "==> $name" >&2
  "$@"
  echo "<== $name: $((SECONDS - start)) s" >&2
}

# Installs those of the named Debian packages that are missing.
install_debian() {
  local name missing=() as_root=()
  for name; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] || missing+=("$name")
  done
  ((${#missing[@]})) || return 0
  command -v apt-get >/dev/null || fail "install your system's packages for Debian's ${missing[*]}, and run this again"
  echo "Installing Debian's ${missing[*]}" >&2
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# conda_environment FOLDER PACKAGE... makes it from conda-forge, unless it was made with the same packages.
conda_environment() {
  command -v micromamba >/dev/null || fail "this needs micromamba: see https://mamba.readthedocs.io"
  [[ $(cat "$1/asked" 2>/dev/null) != "${*:2}" ]] || return 0
  rm -rf "$1"
  micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "${@:2}"
  echo "${*:2}" >"$1/asked"
}

# build_package editable|wheel TESTS leaves a wheel of that kind in build/KIND. Both kinds, the C++ tests (if TESTS is
# ON) and the example come from one CMake tree.
build_package() {
  rm -rf "build/$1"
  if command -v ccache >/dev/null; then
    local -x CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$PWD
  fi
  # As in CI, so that ccache serves both.
  [[ $2 == OFF ]] || local -x CMAKE_ARGS="-DTAILRACE_WERROR=ON ${CMAKE_ARGS:-}"
  SKBUILD_BUILD_DIR=$tree SKBUILD_CMAKE_DEFINE=TAILRACE_TESTS=$2 PYTHONPATH=scripts \
    "$tools/bin/python" -c "import build_backend; build_backend.build_$1('build/$1')"
}

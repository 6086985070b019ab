# Sourced by the other scripts: set-up that is skipped where it is already done.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# With no GPU to run them on, one target's kernels are enough. The default has six, and takes five times as long.
if [[ ${NARROWCAST_BACKEND:-cuda} == cuda ]] && command -v nvcc >/dev/null && ! nvidia-smi -L &>/dev/null; then
  export NARROWCAST_ARCHITECTURES=${NARROWCAST_ARCHITECTURES:-90a}
fi

heading() {
  printf '\n== %s%s\n' "$*" "${CI:+ ($(date +%T))}"
  [[ -z ${STEP_LOG:-} ]] || printf '%s\t%s\n' "$EPOCHSECONDS" "$*" >>"$STEP_LOG"
}

# Installs Debian packages. Elsewhere, CMake names whatever is missing.
need_packages() {
  command -v dpkg-query >/dev/null || return 0
  local package missing=() root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || root=(sudo)
  heading "Installing ${missing[*]}"
  "${root[@]}" apt-get update -qq &&
    "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

pip_install() { python -m pip install --quiet --disable-pip-version-check "$@"; }

# Activates .venv, with all that building the Python package needs.
need_python() {
  command -v c++ >/dev/null || need_packages g++
  command -v "${PYTHON:=python3}" >/dev/null || need_packages python3
  "$PYTHON" -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
  "$PYTHON" -c 'import os, sys, sysconfig; sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' ||
    need_packages python3-dev
  if [[ ! -x .venv/bin/pip ]]; then
    "$PYTHON" -m venv .venv
    # A torch that is already installed was chosen for this machine's GPU, so the new environment borrows it.
    "$PYTHON" -c 'import importlib.util as u, os; s = u.find_spec("torch"); s and print(os.path.dirname(os.path.dirname(s.origin)))' \
      >"$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
  fi
  # shellcheck source=/dev/null
  source .venv/bin/activate
  pip_install 'torch>=2.11' numpy filelock tqdm 'scikit-build-core>=0.11' 'cmake>=3.25' ninja
}

# The tests and the package compile the same kernels, and most builds the same host code.
need_compiler_cache() {
  need_packages ccache && command -v ccache >/dev/null || return 1
  export CMAKE_{CXX,CUDA,HIP}_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$PWD
  # Else the package's build names the compiler otherwise, and ccache takes nvcc's -gencode for -g, which
  # ties an object to its folder.
  export CXX=${CXX:-c++} CCACHE_NOHASHDIR=1
}

# Without a network the rest still runs; in CI nothing may be left out.
optional() { [[ -z ${CI:-} ]] && echo "warning: going on without $*" >&2; }

need_test_tools() {
  need_packages libgtest-dev libgmock-dev libbenchmark-dev || optional "installing GoogleTest and Google Benchmark"
  need_compiler_cache || optional "ccache"
  need_python
  pip_install pytest pytest-xdist ml_dtypes matplotlib
  pip_install en_dtypes torchao || optional "the HiFloat8 and torchao oracles"
  pip_install accelerate safetensors transformers compressed-tensors peft || optional "the tests of models and checkpoints"
}

# install_package [BUILD FOLDER]
install_package() {
  heading "Building and installing narrowcast"
  pip_install --no-build-isolation --no-deps --config-settings=build-dir="build/${1:-python}" \
    --config-settings=cmake.define.NARROWCAST_WERROR="${CI:-OFF}" .
}

# build FOLDER [CMAKE OPTION...]
build() {
  local folder=build/$1
  shift
  cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DCMAKE_EXPORT_COMPILE_COMMANDS=ON "$@"
  cmake --build "$folder" --parallel "$(nproc)"
}

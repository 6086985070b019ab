# Sourced by CI: compilers for GPUs that this machine need not have. Needs Debian 12, root and micromamba.
# shellcheck shell=bash

TOOLCHAINS=${NARROWCAST_TOOLCHAINS:-${XDG_CACHE_HOME:-$HOME/.cache}/narrowcast}
LLVM=22

# conda_environment NAME PACKAGE...
conda_environment() {
  local prefix=$TOOLCHAINS/$1
  shift
  [[ $(cat "$prefix/packages" 2>/dev/null) == "$*" ]] && return
  command -v micromamba >/dev/null || { echo "install micromamba, which fetches: $*" >&2; return 1; }
  rm -rf "$prefix"
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
  echo "$*" >"$prefix/packages"
}

need_cuda_tools() {
  conda_environment cuda-tools cuda-cuobjdump=13.0 cuda-nvdisasm=13.0
  PATH=$PATH:$TOOLCHAINS/cuda-tools/bin
}

# Sets OLDEST_CUDA to the CMake options for the oldest CUDA that the project supports.
need_oldest_cuda() {
  conda_environment cuda-12.4 cuda-version=12.4 cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static
  local root=$TOOLCHAINS/cuda-12.4
  OLDEST_CUDA=(-DCMAKE_CUDA_COMPILER="$root/bin/nvcc" -DCUDAToolkit_ROOT="$root/targets/x86_64-linux")
}

# conda-forge has HIP's runtime but not its headers. Debian forky has those; an apt with state of its
# own downloads them, so the system's sources stay as they are.
unpack_hip_headers() {
  local root=$1 apt=$1/apt mirror
  apt-get update -qq
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Codename: bookworm' | sed -n 1p)
  mkdir -p "$apt/lists/partial" "$apt/parts"
  touch "$apt/status"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror forky main" >"$apt/sources.list"
  cat >"$apt/apt.conf" <<END
Dir::Etc::sourcelist "$apt/sources.list";
Dir::Etc::sourceparts "$apt/parts";
Dir::State::lists "$apt/lists";
Dir::State::status "$apt/status";
Dir::Cache "$apt";
APT::Sandbox::User "root";
END
  apt-get -c "$apt/apt.conf" update -qq
  (cd "$apt" && apt-get -c apt.conf download -qq libamdhip64-dev && dpkg-deb --extract libamdhip64-dev_*.deb files)
  cp -a "$apt/files/usr/include/hip" "$root/include/"
  cp -a "$apt/files/usr/share/hip" "$root/share/"
  rm -rf "$apt"
}

# Sets HIP to the CMake options for a HIP build with Debian's clang.
need_hip() {
  need_packages clang-$LLVM clang-tools-$LLVM lld-$LLVM llvm-$LLVM libclang-rt-$LLVM-dev
  conda_environment hip hip-runtime-amd=6.3.3 rocm-device-libs=6.4.3
  local root=$TOOLCHAINS/hip
  if [[ ! -f $root/clang.cfg ]]; then
    unpack_hip_headers "$root"
    # ROCm 6's headers read a macro that newer clangs do not define.
    cat >"$root/include/wave_size.h" <<'END'
#if defined(__GFX9__) || !defined(__HIP_DEVICE_COMPILE__)
#define __AMDGCN_WAVEFRONT_SIZE 64
#else
#define __AMDGCN_WAVEFRONT_SIZE 32
#endif
END
    echo "--rocm-path=$root --rocm-device-lib-path=$root/lib/amdgcn/bitcode -include $root/include/wave_size.h" \
      "-L$root/lib -Wl,-rpath,$root/lib" >"$root/clang.cfg"
  fi
  HIP=(-DNARROWCAST_BACKEND=hip -DCMAKE_HIP_COMPILER=clang++-$LLVM -DCMAKE_HIP_COMPILER_ROCM_ROOT="$root"
    -DCMAKE_HIP_FLAGS=--config="$root/clang.cfg")
}

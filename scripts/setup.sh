# shellcheck shell=bash
# Installs what is missing, and builds. Sourced by ./run, ./test and .ci/run, which set $root.
# Everything here prints to standard error.

: "${root:?}"
reference=$root/.reference

note() {
    printf '%s\n' "$*" >&2
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Installs those of the named Debian packages that are missing.
install_packages() {
    command -v dpkg-query >/dev/null || return 0 # elsewhere, CMake names what it cannot find
    local installed package missing=()
    installed=$(dpkg-query -W -f '${Package} ${db:Status-Status}\n' "$@" 2>/dev/null || true)
    for package; do
        grep -qxF "$package installed" <<<"$installed" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    if ((EUID != 0)) && ! command -v sudo >/dev/null; then
        note "Going on without these packages, which only root can install: ${missing[*]}"
        return 0
    fi
    note "Installing ${missing[*]}"
    as_root apt-get update -qq >&2 || true # one stale source need not stop us
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=120 "${missing[@]}" >&2 </dev/null
}

# Installs what the build needs, and any packages named. A tool or library that came some other
# way, such as a cluster's MPI, is left in charge.
install_build_packages() {
    local packages=(ca-certificates libc6-dev libjansson-dev libpcre2-dev librandom123-dev
        libssl-dev libutf8proc-dev libxxhash-dev libzstd-dev libyaml-dev zlib1g-dev)
    if [[ $(uname -m) == x86_64 ]]; then
        packages+=(libdnnl-dev)
    else
        packages+=(libopenblas-openmp-dev)
    fi
    command -v cc >/dev/null || packages+=(gcc)
    command -v cmake >/dev/null || packages+=(cmake)
    command -v ninja >/dev/null || packages+=(ninja-build)
    command -v pkg-config >/dev/null || packages+=(pkg-config)
    pkg-config --exists libcurl 2>/dev/null || packages+=(libcurl4-openssl-dev)
    pkg-config --exists libcrypto 2>/dev/null || packages+=(libssl-dev)
    mpicc -E -include mpi.h -x c /dev/null &>/dev/null || packages+=(libopenmpi-dev openmpi-bin)
    install_packages "${packages[@]}" "$@"
}

# build PRESET FOLDER [TARGET]: silent when there is nothing to do.
build() {
    local preset=$1 folder=$root/$2 target=${3:-all} log
    mkdir -p "$folder"
    (
        flock 9 # several copies of ./run may start at once, as under mpirun
        if [[ $preset != release || ! -f $folder/build.ninja ]]; then
            local options=(--preset "$preset")
            [[ ! -f $folder/Makefile ]] || options+=(-G "Unix Makefiles") # configured by hand
            if ! log=$(cd "$root" && cmake "${options[@]}" 2>&1); then
                note "$log"
                exit 1
            fi
        fi
        if [[ -t 2 ]]; then
            cmake --build "$folder" --parallel "$(nproc)" --target "$target" >&2
        elif ! log=$(cmake --build "$folder" --parallel "$(nproc)" --target "$target" 2>&1); then
            note "$log"
            exit 1
        fi
    ) 9>"$folder/.lock" </dev/null
}

reference_is_current() {
    [[ -x $reference/bin/python ]] &&
        "$reference/bin/python" - "$root/scripts/reference.txt" 2>/dev/null <<'PYTHON'
import sys
from importlib.metadata import version

for line in open(sys.argv[1]):
    name, _, wanted = line.strip().partition("==")
    if not name.startswith("#") and wanted not in (version(name).split("+")[0], ""):
        sys.exit(1)
PYTHON
}

# conda-forge's PyTorch comes without the gigabytes of CUDA libraries that pip's brings.
reference_from_conda() {
    command -v micromamba >/dev/null || return
    local packages from_pip='bitsandbytes|datasets|peft|trl'
    mapfile -t packages < <(sed -E "/^(#|($from_pip|tensorboard)=)/d; s/^torch=/pytorch-cpu=/" \
        "$root/scripts/reference.txt")
    rm -rf "$reference"
    micromamba create -y -q -p "$reference" --override-channels -c conda-forge python=3.12 \
        "${packages[@]}" || return
    # Its server's grpcio conflicts with this PyTorch. Its reader needs only absl-py and protobuf.
    micromamba install -y -q -p "$reference" --override-channels -c conda-forge --no-deps \
        "$(grep '^tensorboard=' "$root/scripts/reference.txt")" || return
    # Its TRL, PEFT and bitsandbytes are old. The constraints keep pip from changing a pinned package.
    mapfile -t packages < <(grep -E "^($from_pip)=" "$root/scripts/reference.txt")
    "$reference/bin/python" -m pip install -q -c "$root/scripts/reference.txt" "${packages[@]}"
}

# make_venv FOLDER REQUIREMENTS
make_venv() {
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv || return
    rm -rf "$1"
    python3 -m venv "$1" && "$1/bin/python" -m pip install -q -r "$2"
}

install_reference() {
    reference_is_current && return
    note "Installing PyTorch and transformers, the tests' reference, in $reference"
    { reference_from_conda || make_venv "$reference" "$root/scripts/reference.txt"; } >&2
}

# Fused attention needs these headers.
install_cudnn_frontend() {
    local folder=$root/.cudnn-frontend
    [[ ! -d $folder/include ]] || return 0
    note "Installing the headers of cuDNN's frontend in $folder"
    if python3 -m pip install -q --no-deps --only-binary :all: --target "$folder" \
        nvidia-cudnn-frontend==1.18.0 >&2; then
        touch -c "$root/build/CMakeCache.txt" # so that CMake looks again
    else
        note "Going on without them: attention on GPUs will be tiled, which is slower"
    fi
}

# Looks where CMake does, and then among what install_cuda leaves.
find_nvcc() {
    local folder
    for folder in "${CUDA_HOME:-}" "${CUDA_PATH:-}" /usr/local/cuda; do
        [[ -z $folder || ! -x $folder/bin/nvcc ]] || return 0
    done
    command -v nvcc >/dev/null && return
    [[ -x $root/.cuda/bin/nvcc ]] && export CUDA_HOME=$root/.cuda
}

# Enough of the toolkit to compile the module and the harness. It needs no GPU or driver.
install_cuda() {
    find_nvcc && return
    command -v micromamba >/dev/null || return
    note "Installing nvcc, cuBLAS and NCCL in $root/.cuda"
    micromamba create -y -q -p "$root/.cuda" --override-channels -c conda-forge cuda-version=13.0 \
        cuda-nvcc-impl cuda-cudart-static libcublas-dev nccl >&2 && find_nvcc
}

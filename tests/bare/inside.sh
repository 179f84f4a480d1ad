# shellcheck shell=bash
# What tests/bare/run does inside the root. Any failure ends it.
set -euo pipefail
cd /job

# train_by_command ENVIRONMENT, which is not on the PATH
train_by_command() {
    "$1/bin/shardline" train --model config.json --tokenizer bytes --ranks 2 --steps 5 \
        --data /usr/share/common-licenses/GPL-3 --out "$1-run" | tee "$1.log"
    grep -q '^Ranks  *2 ' "$1.log"
    test -s "$1-run/model/model.safetensors"
}

echo "== Debian $(cat /etc/debian_version), $(python3 --version), with no compiler and no MPI"
if compgen -c | grep -xE 'cc|gcc|clang|mpi(cc|exec|run)' || ldconfig -p | grep libmpi; then
    exit 1
fi
python3 -m venv wheel
wheel/bin/pip install -q --only-binary :all: ./*.whl

echo "== The command"
train_by_command wheel
echo "== shardline.Trainer under mpirun"
wheel/bin/mpirun -n 2 wheel/bin/python native.py

wheel/bin/pip install -q --only-binary :all: "$(echo ./*.whl)[torch]" mpi4py
torchrun=(wheel/bin/torchrun --nproc-per-node 2 --master-addr 127.0.0.1)
echo "== shardline.Trainer on mpi4py's communicator"
wheel/bin/mpirun -n 2 wheel/bin/python native.py mpi4py
echo "== shardline.Trainer under torchrun, beside PyTorch's OpenMP"
"${torchrun[@]}" native.py torch-first
"${torchrun[@]}" native.py torch-last
echo "== shardline.torch under torchrun, with MPI uninstalled"
wheel/bin/pip uninstall -q -y mpich
"${torchrun[@]}" sharded.py

echo "== pip install git+file://, with the packages that docs/installing.md lists"
read -ra packages < <(sed -n '/^sudo apt install gcc/,/[^\\]$/p' source/docs/installing.md |
    tr -d '\\\n' | cut -d ' ' -f 4-)
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends git "${packages[@]}" \
    >/dev/null
python3 -m venv git
git/bin/pip install -q git+file:///job/source
train_by_command git
mpirun -n 2 --allow-run-as-root --oversubscribe --bind-to none git/bin/python native.py
echo "== All passed"

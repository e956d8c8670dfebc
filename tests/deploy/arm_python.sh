#!/bin/bash
# Unpack Debian's arm64 Python into ROOT, and make ROOT/usr/bin/python3 run it as a Cortex-A72,
# the Raspberry Pi 4's core. It needs no root, and changes nothing outside ROOT.
set -euo pipefail
root=$(realpath -m -- "${1:?usage: arm_python.sh ROOT}")
qemu=$(command -v qemu-aarch64-static) || {
    echo "Install the emulator: sudo apt install qemu-user-static" >&2
    exit 1
}

mkdir -p "$root"/apt/{lists,archives}/partial "$root/proc"
: >"$root/apt/status"
apt=(
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o APT::Sandbox::User="$(id -un)" -o Dir::State="$root/apt" -o Dir::Cache="$root/apt"
    -o Dir::State::status="$root/apt/status"
)
"${apt[@]}" update || true # a source with no arm64 packages may fail
"${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6
for package in "$root"/apt/archives/*.deb; do
    dpkg -x "$package" "$root"
done
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

# ONNX Runtime crashes if it reads this machine's /proc/cpuinfo.
for ((core = 0; core < $(nproc --all); core++)); do
    printf '%s\t: %s\n' processor "$core" Features 'fp asimd evtstrm crc32 cpuid' \
        'CPU implementer' 0x41 'CPU architecture' 8 'CPU variant' 0x0 'CPU part' 0xd08 \
        'CPU revision' 3
    echo
done >"$root/proc/cpuinfo"

# With -0, Python takes this script for its own executable, so environments and child processes
# come through it too.
python=$(realpath "$root/usr/bin/python3")
rm "$root/usr/bin/python3"
# shellcheck disable=SC2016
printf '#!/bin/bash\nexec %q -cpu cortex-a72 -L %q -0 "$0" %q "$@"\n' \
    "$qemu" "$root" "$python" >"$root/usr/bin/python3"
chmod +x "$root/usr/bin/python3"

#!/usr/bin/env bash
# Make FOLDER/python: Debian's Python for AArch64 under qemu-user, with the REQUIREMENTS installed.
# It needs Debian's apt and PYTHON's pip. It needs no root, and changes nothing outside FOLDER.
#
# usage: make_arm_python.sh FOLDER PYTHON REQUIREMENT...
set -euo pipefail
if ! command -v apt-get >/dev/null; then
    echo "make_arm_python.sh: this takes its packages from Debian; run it in a container of Debian" >&2
    exit 1
fi
mkdir -p "$1"
folder=$(realpath "$1")
python=$2
shift 2

# Unpack packages of one architecture, with all that they depend on, into FOLDER/ARCHITECTURE.
unpack() {
    local architecture=$1 state=$folder/apt-$1
    shift
    mkdir -p "$state/lists/partial" "$state/archives/partial"
    touch "$state/status"
    local apt=(apt-get -qq -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture")
    apt+=(-o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state")
    apt+=(-o "APT::Sandbox::User=$(id -un)")
    # A source that cannot be reached matters only if a package is then missing.
    "${apt[@]}" update || true
    "${apt[@]}" install --yes --download-only --no-install-recommends "$@"
    for package in "$state"/archives/*.deb; do
        dpkg-deb --extract "$package" "$folder/$architecture"
    done
    rm -r "$state"
}

host=$(dpkg --print-architecture)
unpack "$host" qemu-user-static
unpack arm64 python3 libstdc++6
# Debian 13 has the emulator under its plain name, and keeps libraries under /usr alone.
emulator=$(find "$folder/$host/usr/bin" -type f -name 'qemu-aarch64' -o -type f -name 'qemu-aarch64-static')
mv "$emulator" "$folder/qemu"
rm -r "${folder:?}/$host"
[[ -e $folder/arm64/lib ]] || ln -s usr/lib "$folder/arm64/lib"

# The interpreter takes this script for its own path, so the processes that it starts are emulated too.
cat >"$folder/python" <<'END'
#!/bin/sh
folder=$(dirname "$0")
PYTHONHOME=$folder/arm64/usr exec "$folder/qemu" -cpu neoverse-n1 -L "$folder/arm64" -0 "$0" "$folder/arm64/usr/bin/python3" "$@"
END
chmod +x "$folder/python"

version=$("$folder/python" -c 'import sysconfig; print(sysconfig.get_python_version())')
packages=$folder/arm64/usr/lib/python3/dist-packages
"$python" -m pip install --quiet --upgrade --target "$packages" --python-version "$version" --only-binary :all: \
    --platform manylinux2014_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux_2_28_aarch64 "$@"

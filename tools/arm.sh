#!/bin/sh
# Make FOLDER/python: Debian's arm64 Python under qemu-user, with the aarch64 wheels that the tests
# need. FOLDER is a virtual environment of this machine's Python, which fetches them.
set -eu
folder=$(realpath "$1")
root=$folder/root
for program in qemu-aarch64 mmdebstrap; do
    command -v $program >/dev/null || {
        echo "$program is missing: apt-get install qemu-user mmdebstrap" >&2
        exit 1
    }
done

[ -x "$root/usr/bin/python3.11" ] ||
    mmdebstrap --variant=extract --arch=arm64 --include=python3.11,libstdc++6 bookworm "$root"

# pip would choose each wheel's dependencies for this machine, whatever --platform says.
site=$root/usr/lib/python3/dist-packages
"$folder/bin/python" -m pip install --quiet uv
"$folder/bin/uv" pip install --system-certs --compile-bytecode --target "$site" \
    --python-version 3.11 --python-platform aarch64-manylinux_2_36 \
    --requirements pyproject.toml --group portable

# Neoverse N1 has what most Arm servers and laptops share, and is quicker to emulate than SVE.
cat >"$folder/python" <<END
#!/bin/sh
exec qemu-aarch64 -cpu "\${QEMU_CPU:-neoverse-n1}" -L "$root" "$root/usr/bin/python3.11" "\$@"
END
chmod +x "$folder/python"

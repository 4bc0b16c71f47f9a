#!/bin/bash
# Puts Intel's Triton and its native compiler, ocloc, into the folder $2, with the Python $1. It needs no root.
# The stable Debian's ocloc does not know Arc B, so this unpacks that of Debian unstable, with its own glibc.
set -euo pipefail
python=$1
mkdir -p "$2"/{apt/lists/partial,apt/archives/partial,apt/none,root,bin}
folder=$(realpath "$2")

"$python" -m pip install --quiet --upgrade --no-deps --no-compile --target "$folder/triton" triton-xpu==3.3.0b1

keyring=/usr/share/keyrings/debian-archive-keyring.gpg
if [ ! -f $keyring ]; then
    echo "devices/install.sh needs apt and the package debian-archive-keyring" >&2
    exit 1
fi
mirror=${DEBIAN_MIRROR:-$(awk '/^URIs/ { print $2; exit }' /etc/apt/sources.list.d/debian.sources 2>/dev/null || true)}
echo "deb [signed-by=$keyring] ${mirror:-https://deb.debian.org/debian} unstable main" >"$folder/apt/sources.list"
apt=(
    apt-get -qq -o Dir::Etc::sourcelist="$folder/apt/sources.list" -o Dir::Etc::sourceparts="$folder/apt/none"
    -o Dir::State::lists="$folder/apt/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$folder/apt"
    -o Debug::NoLocking=1
)
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --no-install-recommends intel-ocloc libigc2 libigdfcl2
for package in "$folder"/apt/archives/*.deb; do
    dpkg --extract "$package" "$folder/root"
done
rm -r "$folder/apt"

libraries=$folder/root/usr/lib/x86_64-linux-gnu
cat >"$folder/bin/ocloc" <<EOF
#!/bin/sh
exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$(ls "$folder"/root/usr/bin/ocloc-*)" "\$@"
EOF
chmod +x "$folder/bin/ocloc"

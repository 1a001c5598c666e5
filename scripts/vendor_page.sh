#!/bin/sh
# Renews the web page's libraries from npm. They are committed, so that installing the package needs no Node.
set -eu
lib=$(cd "$(dirname "$0")/.." && pwd)/msa_server/http/page/lib
packages="preact@11.3.0 htm@3.1.1 marked@18.4.5"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
npm install --silent --ignore-scripts --prefix "$work" $packages
cd "$work/node_modules"

# A browser can't resolve a package's name, and there are no source maps to fetch.
copy() { sed -e 's#from"preact"#from"./preact.js"#' -e '/^\/\/# sourceMappingURL/d' "$1" > "$lib/$2"; }
mkdir -p "$lib"
copy preact/dist/preact.mjs preact.js
copy preact/hooks/dist/hooks.mjs hooks.js
copy htm/dist/htm.mjs htm.js
copy marked/lib/marked.esm.js marked.js
for package in $packages; do
  printf '%s\n\n' "==== $package"
  cat "${package%@*}"/LICENSE*
done > "$lib/LICENSES.txt"

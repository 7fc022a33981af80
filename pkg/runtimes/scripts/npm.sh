#!/bin/sh
# npm installs beside the nearest package.json or node_modules. Where there is
# none, that would be the read-only /node_modules, so name this directory instead.
dir=$PWD
while [ -n "$dir" ] && [ ! -e "$dir/package.json" ] && [ ! -d "$dir/node_modules" ]; do
  dir=${dir%/*}
done
case " $* " in
  *" -g "* | *" --global "* | *" --location"* | *" --prefix"*) ;;
  *) [ -n "$dir" ] || set -- --prefix "$PWD" "$@" ;;
esac
IFS=:
for bin in $PATH; do
  [ "$bin" != "${0%/*}" ] && [ -x "$bin/npm" ] && exec "$bin/npm" "$@"
done
echo "npm is not installed beside this node" >&2
exit 127

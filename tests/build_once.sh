# Runs a compiler's command that ends in `-o TARGET`, unless $BUILT_KERNELS has its result.
set -e
for target; do :; done
built="$BUILT_KERNELS/$(echo "$*" | sed 's/ -o .*//' | cksum | tr ' ' -)"
if [ -f "$built" ]; then
    cp "$built" "$target"
else
    "$@"
    cp "$target" "$built.$$" && mv "$built.$$" "$built"
fi

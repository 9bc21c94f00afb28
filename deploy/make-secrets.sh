#!/bin/sh
# Writes the .env beside this script, with a random database password and tokens.
set -eu
file="$(dirname "$0")/.env"
if [ -e "$file" ]; then
    echo "$file exists already, and was left as it is" >&2
    exit 0
fi
umask 077
for name in POSTGRES_PASSWORD SPENDFUSE_APP_TOKEN SPENDFUSE_READ_TOKEN SPENDFUSE_ADMIN_TOKEN; do
    echo "$name=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"
done > "$file"
echo "Wrote $file"

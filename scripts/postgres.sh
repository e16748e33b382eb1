#!/usr/bin/env bash
# Runs a PostgreSQL server with pgvector for the tests or for a first try, and prints its URL.
#   scripts/postgres.sh start [FOLDER]      makes the database in FOLDER if it is not there yet
#   scripts/postgres.sh stop [FOLDER]
#   scripts/postgres.sh install             only gets the programs
# The server has no port and no password. It answers on a socket in FOLDER, which only you can open.
set -euo pipefail

# PostgreSQL refuses to run as root, so root runs it as nobody, who cannot enter root's home.
if [ "$(id -u)" = 0 ]; then
  home=/var/lib/tbps as_owner=(setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups)
else
  home=${XDG_DATA_HOME:-$HOME/.local/share}/tbps as_owner=(env)
fi
programs=$home/postgres/bin

if [ -f "$(pg_config --sharedir 2>/dev/null)/extension/vector.control" ]; then
  programs=$(pg_config --bindir)
elif [ ! -f "$home/postgres/share/extension/vector.control" ]; then
  conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "Install PostgreSQL with pgvector, or micromamba, with which this script gets them from conda-forge." >&2
    exit 1
  }
  rm -rf "$home/postgres"
  "$conda" create --yes --quiet --prefix "$home/postgres" --override-channels --channel conda-forge postgresql pgvector >&2
fi
[ "${1:-}" != install ] || exit 0

mkdir -p "${2:-$home/database}"
cd "${2:-$home/database}"
case ${1:-} in
start)
  if [ ! -d data ]; then
    [ -z "$(ls -A)" ] || { echo "$PWD is not empty. Give a new folder." >&2; exit 1; }
    chmod 700 .
    [ "$(id -u)" != 0 ] || chown nobody .
    "${as_owner[@]}" "$programs/initdb" data --username tbps --auth trust --encoding UTF8 --locale C --no-sync >/dev/null
    printf '%s\n' "listen_addresses = ''" "unix_socket_directories = '$PWD'" "shared_buffers = 2GB" \
      "maintenance_work_mem = 512MB" "max_wal_size = 4GB" >>data/postgresql.conf
  fi
  "${as_owner[@]}" "$programs/pg_ctl" status -D data >/dev/null ||
    "${as_owner[@]}" "$programs/pg_ctl" start -D data --log server.log --wait --silent
  echo "postgresql://tbps@/postgres?host=$(python3 -c 'import os, urllib.parse; print(urllib.parse.quote(os.getcwd()))')"
  ;;
stop) "${as_owner[@]}" "$programs/pg_ctl" stop -D data --mode fast --wait --silent ;;
*) echo "Say start, stop or install." >&2; exit 2 ;;
esac

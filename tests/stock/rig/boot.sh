# The first process of a node. It starts in the node's folder, inside the node's new namespaces.
set -eu
name=$1 user=$2 python=$3 head=$4

hostname "$name"
for folder in /tmp /dev/shm /home; do mount -t tmpfs node $folder; done
chmod 755 /home
mkdir /home/node
mount --bind home /home/node
for file in passwd group hosts profile; do mount --bind $file /etc/$file; done

if [ "$head" ]; then
  setsid setpriv --reuid "$user" --regid "$user" --clear-groups \
    env -C /home/node HOME=/home/node USER=node "$python" -u -m sky_rig.warm_server &
fi

while true; do
  [ -e unreachable ] || /usr/sbin/sshd -D -e -f "$PWD/sshd_config" || true
  sleep 0.5
done

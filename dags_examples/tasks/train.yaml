resources:
  accelerators: L4

envs:
  EPOCHS: 2

setup: |
  echo "installing dependencies"

run: |
  for epoch in $(seq "$EPOCHS"); do
    echo "epoch $epoch of $EPOCHS: loss 0.$((900 / epoch))"
    sleep 2
  done

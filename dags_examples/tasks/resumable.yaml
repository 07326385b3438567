resources:
  accelerators: H100:8
  use_spot: true

envs:
  STEPS: 30

run: |
  first=$(( $(cat ~/ckpt/step 2>/dev/null || echo 0) + 1 ))
  for step in $(seq "$first" "$STEPS"); do
    sleep 1
    echo "$step" > ~/ckpt/step
    echo "step $step of $STEPS"
  done
  echo "::sky-result::{\"first_step\": $first}"

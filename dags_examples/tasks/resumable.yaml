resources:
  accelerators: H100:8
  use_spot: true

envs:
  CHECKPOINTS:
  STEPS: 30

run: |
  folder="$CHECKPOINTS/$AIRFLOW_CTX_DAG_ID/$AIRFLOW_SKY_EXECUTION_ID"
  mkdir -p "$folder"
  first=$(( $(cat "$folder/step" 2>/dev/null || echo 0) + 1 ))
  for step in $(seq "$first" "$STEPS"); do
    sleep 1
    echo "$step" > "$folder/next" && mv "$folder/next" "$folder/step"
    echo "step $step of $STEPS"
  done
  echo "::sky-result::{\"first_step\": $first}"

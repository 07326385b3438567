"""Commands that managed jobs and cluster jobs are both tested with."""

LARGE = "x" * 500_000
PRINT_LARGE = f"""exec python3 -c 'print("::sky-result::" + chr(34) + "x" * {len(LARGE)} + chr(34), end="")'"""


def rank_1_prints_last(case):
    """Each of two nodes prints its rank as its result."""
    return f"""
        if [ $SKYPILOT_NODE_RANK = 1 ]; then
            for _ in $(seq 300); do [ -e {case.folder}/printed ] && break; sleep 1; done
            sleep 3
        fi
        echo "::sky-result::$SKYPILOT_NODE_RANK"
        echo "rank $SKYPILOT_NODE_RANK is done"
        touch {case.folder}/printed
    """


# SkyPilot then stops rank 0, and records 137 for it.
RANK_1_FAILS = "if [ $SKYPILOT_NODE_RANK = 1 ]; then echo 'no space left'; exit 7; fi; sleep 300"

"""mongodb_client.py PORT DATABASE: run each line of stdin as a command, and print its answer.

Both are Extended JSON. conda-forge's MongoDB comes without a shell.
"""

import importlib
import sys

# Imported by name, because the driver is in an environment that the type checker does not see.
pymongo = importlib.import_module("pymongo")
json_util = importlib.import_module("bson.json_util")


def main() -> None:
    port, database = sys.argv[1:]
    dates = {"datetime_conversion": "DATETIME_MS"}
    client = pymongo.MongoClient("127.0.0.1", int(port), directConnection=True, **dates)
    canonical = json_util.CANONICAL_JSON_OPTIONS.with_options(
        datetime_conversion=client.codec_options.datetime_conversion
    )
    for line in sys.stdin:
        command = json_util.loads(line, json_options=canonical)
        answer = client[database].command(command, codec_options=client.codec_options)
        if "writeErrors" in answer:
            sys.exit(f"{line}failed: {answer['writeErrors']}")
        print(json_util.dumps(answer, json_options=canonical))


if __name__ == "__main__":
    main()

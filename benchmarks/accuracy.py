"""What speed costs in FAA: bf16 against fp32, or the fast recipe against the standard one."""

import argparse

from measuring import settings_of

import hidekit

SIDES = {"precision": ["fp32", "bf16"], "recipe": ["standard", "fast"]}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("compare", choices=SIDES)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    given = parser.parse_args()
    grid = {"scale": "laptop", given.compare: SIDES[given.compare]} | settings_of(given.settings)
    table = hidekit.sweep(**grid)
    print(table[[given.compare, "faa", "error"]].round(2).to_string(index=False, na_rep=""))

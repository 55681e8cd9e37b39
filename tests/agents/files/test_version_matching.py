from pathlib import Path

import pytest

from agents.files.version_matching import compute_revision_score

BOILERPLATE = "Acme Energy\n12 High Street\nThank you for choosing us\nPlease pay on time\nQuestions are welcome\n"
LEDGER = "Date,Payee,Amount\n2027-01-01,Shop,1\n2027-01-02,Shop,2\n"


@pytest.mark.parametrize(
    ("name", "old_text", "new_text", "is_revision"),
    [
        ("lease.txt", "The rent is 900 a month.", "The rent is 950 a month.", True),
        ("notes.txt", "Buy milk and eggs", "Call the plumber today", False),
        ("bill.pdf", f"{BOILERPLATE}Due 1 May\nTotal 40", f"{BOILERPLATE}Due 1 June\nTotal 52", False),
        ("bill.pdf", f"{BOILERPLATE}Due 1 May\nTotal 40", f"{BOILERPLATE}Due 1 May\nTotal 52", True),
        ("bank.csv", LEDGER, LEDGER + "2027-02-01,Shop,3\n" * 9, True),
        ("bank.csv", LEDGER, LEDGER.replace("-01-", "-02-"), False),
        ("bank.csv", LEDGER, LEDGER.replace("01-01", "01-03"), True),
        ("bank.csv", "Date,Amount\n2027-01-01,1", "Date,Amount\n2027-02-01,1", False),
        ("config.py", "A = 1\nB = 2\nC = 3\nD = 4", "A = 1\nB = 2\nC = 5\nD = 6", True),
        ("scan.pdf", "", "", False),
    ],
)
def test_compute_revision_score(name, old_text, new_text, is_revision):
    assert bool(compute_revision_score(Path(name), old_text, new_text)) == is_revision

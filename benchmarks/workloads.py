"""Writes the suites that the speed benchmark runs."""

HEAD = "import os, time, pytest\n"


def functions(number, body):
    return "".join(f"def test_{n}():\n    {body(n)}\n" for n in range(number))


def trivial(tests=20_000):
    return {f"test_{file:04}.py": functions(100, lambda n: "pass") for file in range(tests // 100)}


def jax_shaped(crashes=0):
    def file(number):
        def body(n):
            return (
                "os.abort()" if crashes and n == 10 and number % (100 // crashes) == 2 else "time.sleep(0.01)"
            )

        return f"{HEAD}time.sleep(0.05)\n{functions(20, body)}"

    return {"conftest.py": f"{HEAD}time.sleep(1)\n", **{f"test_{n:03}.py": file(n) for n in range(100)}}


def skewed():
    """120 tests of 0.2 s, then six of 4 s at the end of the last file."""

    def file(number):
        return HEAD + functions(26 if number == 5 else 20, lambda n: f"time.sleep({0.2 if n < 20 else 4})")

    return {f"test_{n}.py": file(n) for n in range(6)}


def hanging_family():
    """Of 32 tests, three in every four hang."""
    body = "time.sleep(0.01 if n % 4 == 0 else 999)"
    return {"test_family.py": f"{HEAD}@pytest.mark.parametrize('n', range(32))\ndef test(n):\n    {body}\n"}


def write(files, folder):
    for name, text in files.items():
        (folder / name).write_text(text)

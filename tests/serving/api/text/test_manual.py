from tests.support.manuals import code_blocks


def test_the_manuals_clients_print_text(back, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    ours = {
        "127.0.0.1:8000": back.http_address,
        "127.0.0.1:8001": back.address,
        "SmolLM2-135M-Instruct": "tiny",
        "max_tokens=32": "max_tokens=32, temperature=0",
        '"max_tokens": 32': '"max_tokens": 32, "temperature": 0',
    }
    printed = []
    for _, code in code_blocks("generation/api.md"):
        for theirs, replacement in ours.items():
            code = code.replace(theirs, replacement)
        exec(code, {})
        printed.append(bool(capsys.readouterr().out))
    assert printed == [True, True]

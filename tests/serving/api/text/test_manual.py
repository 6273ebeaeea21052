import json
import subprocess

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


def test_the_manuals_curl_gets_events(back):
    [script] = [x for _, x in code_blocks("generation/api.md", "sh") if x.startswith("curl")]
    script = script.replace("localhost:8000", f"--fail --noproxy '*' {back.http_address}")
    script = script.replace("SmolLM2-135M-Instruct", "tiny").replace("32}", '32, "seed": 0}')
    printed = subprocess.run(["sh", "-ec", script], capture_output=True, check=True).stdout
    events = [json.loads(each.removeprefix(b"data: ")) for each in printed.splitlines() if each]
    assert len(events) > 1
    assert "".join(each["text_output"] for each in events)

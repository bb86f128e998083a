"""A tokenizer's folder is made to be shared: it has no corpus, no path and no credential."""

import subprocess
from pathlib import Path

import pytest

import bese
from bese.cute.credentials import without_credentials
from bese.data.documents import read_documents
from tests.bese.cute.samples import NOISE, code, write_files

BUILD = "cute build --vocab-size 4000 --baseline none --output out"
WORD = "Wint3r" + "Zebra$Qx"
PLAIN = "zebraquixotewinter"
FORMS = [
    f'GITHUB_TOKEN = "{PLAIN}"',
    f"dsn: admin:{PLAIN}@tcp(host:3306)/db",
    f'get(url, auth=("admin", "{PLAIN}"))',
    f"CREATE ROLE app WITH PASSWORD '{PLAIN}';",
    f"curl -u admin:{PLAIN} host",
    f"machine host login admin password {PLAIN}",
    f'DB = "postgres://admin:{WORD}@db.example/prod"',
    f"redis://:{PLAIN}@cache:6379/0",
    f"amqp://u:{PLAIN}/@{WORD}@mq",
    f"https://{PLAIN}@errors.example/4",
    f"PASSWORD = '{PLAIN}'",
    f'let db_password: &str =\n    "{PLAIN}";',
    f'{{"clientSecret": "{PLAIN} {WORD}"}}',
    f"POSTGRES_PASSWORD: {PLAIN}",
    f"Server=db;Uid=sa;Pwd={PLAIN};",
    f"<password>{PLAIN}</password>",
    f'os.getenv("API_KEY", "{PLAIN}")',
    f"Authorization: Bearer {PLAIN}",
    f"token = '{PLAIN}'",
    f'Client("{NOISE}")',
]


def tokens_in(folder):
    tokenizer = bese.load(folder)
    return [tokenizer.decode([token]) for token in range(tokenizer.vocab_size)]


def test_the_folder_holds_the_tokenizer_alone(run, tmp_path):
    write_files("code", {"billing/acme_contract.py": "# A sentence that stands only once.\n"})
    run(f"{BUILD} --corpus {tmp_path}/code").ok()
    files = {path.name: path.read_text() for path in Path("out").rglob("*")}
    assert files.keys() == {"cute.json", "tokenizer.json", "tokenizer_config.json", "manifest.json"}
    for private in ("acme_contract", "billing", tmp_path.name, "only once"):
        assert private not in "".join(files.values())


@pytest.mark.parametrize("line", FORMS, ids=range(len(FORMS)))
def test_no_token_spells_a_credential_or_a_part_of_one(run, line):
    write_files("few", {f"{n}.py": f"kept_{n} = marvellous\n{line}\n{n}" for n in range(3)})
    assert "Kept 3 files" in run(f"{BUILD} --corpus few").ok().err
    tokens = "\0".join(tokens_in("out"))
    assert "marvellous" in tokens
    for secret in (WORD, PLAIN, NOISE):
        assert not [
            secret[n : n + 4] for n in range(len(secret) - 3) if secret[n : n + 4] in tokens
        ]


def test_a_password_that_is_named_once_is_dropped_everywhere(run):
    files = {f"{n}.py": f"connect('admin', '{WORD}') # {n}" for n in range(3)}
    write_files("few", files | {"url.txt": f"mysql://admin:{WORD}@db"})
    run(f"{BUILD} --corpus few").ok()
    assert "connect" in "".join(tokens_in("out")) and "Zebra" not in "".join(tokens_in("out"))


def test_ordinary_code_is_learned_whole():
    urls = "get('http://localhost:8080/users/@me', 'ssh://git@host/a:b')\n"
    texts = [*map(str.encode, code(5)), urls.encode(), b"createUint8ArrayFromBuffer()" * 2]
    assert list(without_credentials(texts)) == texts


def git(*arguments):
    subprocess.run(["git", *arguments], check=True, capture_output=True)


FILES = ["a.py", "b.log", "dist/c.py", "sub/d.py", "sub/local.py", "sub/e.log", "new/f.log"]


@pytest.fixture
def kept(run):
    write_files("repo", {name: name for name in FILES} | {"new/g.py": "new/g.py"})
    write_files("repo", {".gitignore": "*.log\ndist/\n", "sub/.gitignore": "local.py\n!e.log\n"})

    def kept(corpus):
        err = run(f"{BUILD} --corpus {corpus} --save-corpus texts").ok().err
        return sorted(read_documents(["texts"])), err

    return kept


@pytest.mark.parametrize("is_repository", [True, False])
@pytest.mark.parametrize("corpus", ["repo", "'repo/**/*.*'", "."])
def test_files_that_git_ignores_are_not_corpus(kept, corpus, is_repository):
    if is_repository:
        git("init", "repo")
    texts, err = kept(corpus)
    assert [text for text in texts if len(text) < 20] == [
        "a.py",
        "new/g.py",
        "sub/d.py",
        "sub/e.log",
    ]
    assert "4 ignored by git" in err


def test_git_itself_decides_also_from_inside_a_repository(kept):
    git("init", "repo")
    write_files("repo", {".git/info/exclude": "g.py\n", "new/h.log": "tracked"})
    git("-C", "repo", "add", "--force", "new/h.log")
    assert kept("repo/new")[0] == ["tracked"]


def test_what_is_named_is_read_though_git_ignores_it(kept):
    git("init", "repo")
    write_files("repo/dist", {"in/.gitignore": "y.py", "in/x.py": "x", "in/y.py": "y"})
    assert kept("repo/b.log repo/dist/in repo/dist")[0] == ["b.log", "dist/c.py", "x"]


def test_without_git_a_folder_with_its_rules_is_refused(kept, run, monkeypatch):
    monkeypatch.setenv("PATH", "")
    run(f"{BUILD} --corpus repo").refused("git is needed", "repo")
    run(f"{BUILD} --corpus code").ok()

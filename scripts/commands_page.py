"""Print docs/commands.md, from the commands in vidllm/cli."""

import typer

from vidllm.cli import app

HEAD = """\
# Commands

<!-- Made from vidllm/cli by `python scripts/commands_page.py > docs/commands.md`. -->

`vidllm COMMAND --help` says the same, and `vidllm --version` gives the version. `KEY.PATH=VALUE` overrides a
[setting](settings.md). An error that you can fix is one message, with the exit status 1.
"""

print(HEAD, end="")
for name, command in typer.main.get_group(app).commands.items():
    usage = [f"vidllm {name}"]
    rows = []
    for parameter in command.params:
        is_option = parameter.param_type_name == "option"
        written = parameter.opts[0] if is_option else parameter.metavar
        if not is_option or parameter.required:
            usage.append(f"{written} FILE" if is_option else written)
        if parameter.help and not parameter.hidden:
            default = (
                "" if parameter.default in (None, "{}") or parameter.default is False else f"`{parameter.default}`"
            )
            rows.append(f"| `{written}` | {default} | {parameter.help} |")
    print(f"\n## {name}\n\n```sh\n{' '.join(usage)}\n```\n\n{command.help}")
    if rows:
        print("\n| Argument | Default | Meaning |\n|---|---|---|", *rows, sep="\n")

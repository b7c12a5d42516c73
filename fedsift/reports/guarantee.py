"""What left a site and what protects it, in plain words."""

from fedsift.config.schema import Config

_FIGURES = (
    "Figures that the server got under this site's name: its columns' names, its common "
    "categories and units, the columns in which it stands apart, its numbers of rows and of each "
    "label, its loss in each round, how its labels agree with the model, the model's scores on its "
    "test rows, and this page's totals."
)
_MODEL = "The server and every site get the trained model, which can show that a row was used."


def in_a_line(level: str, privacy: dict[str, object] | None) -> str:
    """``privacy`` is that of result.json."""
    sums = "masked sums" if level == "masked" else "open: the server saw each site's sums"
    if not privacy:
        return sums
    unit = privacy.get("unit", "site")
    return f"ε = {privacy['epsilon']:.3g} at δ = {privacy['delta']:g} for each {unit}; {sums}"


def what_left(config: Config, keys_checked: bool = True) -> list[str]:
    """Return the paragraphs of a site's page."""
    privacy = config.privacy
    lines = ["No row, and no verdict on a row, was sent. This page and audit.csv stay here."]
    if not config.data.is_deployed():
        lines[0] = f"This run was a simulation on one machine, of the following. {lines[0]}"
    if privacy.level == "masked":
        lines.append(
            "Sums over this site's rows left under masks. The server could read only totals over "
            f"{privacy.least_sites} sites or more. Sites that know each other's parts can work out "
            "the rest of a total."
        )
        if not keys_checked:
            lines[-1] += (
                " This site has no roster, so it took the server's word for the others' keys."
            )
    else:
        lines.append(
            "Sums over this site's rows left without masks, so the server could read them. "
            "It may be able to rebuild rows from them."
        )
    bound = f"differential privacy with ε = {privacy.epsilon or 0:g} and δ = {privacy.delta:g}"
    if privacy.per_row:
        lines.append(
            f"Proved: each row has {bound}, also from the server and from any one other site. "
            "The sites added the noise themselves. No other figure left."
        )
    elif privacy.per_site:
        lines.append(
            f"Proved: this whole site has {bound}, from all but the server, which added the noise. "
            "No other figure left."
        )
    elif privacy.level == "masked":
        tested = "Tested, but not proved: the totals are too narrow to rebuild a row from."
        lines += [_FIGURES, f"{tested} {_MODEL}"]
    else:
        lines += [_FIGURES, f"There is no guarantee. {_MODEL}"]
    if privacy.transcript:
        lines.append("Every message is in sent/ and received/, beside this page.")
    return lines

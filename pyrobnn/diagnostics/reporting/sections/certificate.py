"""PAC-Bayes certificates with their parts, or the reason that a posterior has none."""

from pyrobnn import bounds
from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.diagnostics.guarantees.certificate import Certificate, complete, prepare, round_up
from pyrobnn.diagnostics.reporting.parts import Cell, Evidence, Part, Section, Table, Text, number
from pyrobnn.errors import DataError, IncompatibleError

ORDER = 48

_CONFIDENCE, _NUM_SAMPLES = 0.95, 1000
_HOPELESS = 0.5  # a bound that is above this even without errors is not worth the draws
_COLUMNS = ("Method", "Bound", "Confidence", "Rows", "Sampled error", "Corrected", "KL", "Union")


def build(evidence: Evidence) -> Section | None:
    """Return the section, if certificates were given or the training rows allow an attempt."""
    given = evidence.certificates or {}
    attempts = evidence.certificates is None and evidence.train is not None
    entries = [
        entry
        for entry in evidence.entries
        if entry.name in given
        or (
            attempts
            and entry.post.task == "classification"
            and hasattr(entry.post, "kl_divergence")
        )
    ]
    if not entries:
        return None
    certificates = [given.get(e.name) or _attempt(evidence, e, len(entries)) for e in entries]
    issued = [
        (e, c) for e, c in zip(entries, certificates, strict=True) if isinstance(c, Certificate)
    ]
    parts: list[Part] = [
        Text(
            "A certificate is an upper bound on how often a network drawn from the posterior errs "
            "on new rows. It needs no test set, and it does not cover the averaged or "
            "linearised prediction that the rest of this page scores."
        )
    ]
    if issued:
        parts.append(Table(_COLUMNS, [[evidence.method(e), *_cells(c)] for e, c in issued]))
        legend = (
            "The sampled error is measured on the certified rows, and corrected for Monte Carlo "
            "error. The KL from the prior and the union bound over what was tried are in nats."
        )
        parts.append(Text(legend, note=True))
    for entry, result in zip(entries, certificates, strict=True):
        said = result.notes if isinstance(result, Certificate) else [f"No certificate. {result}"]
        parts += [Text(f"`{entry.name}`: {sentence}", note=True) for sentence in said]
    sentences = [
        f"At {100 * c.confidence:g}% confidence, a network drawn from {e.name} errs on at most "
        f"{round_up(c.bound, 3):.1%} of new rows."
        for e, c in issued
        if c.bound < _HOPELESS
    ]
    return Section("Certificates", parts, sentences)


def _attempt(evidence: Evidence, entry: Entry, tried: int) -> Certificate | str:
    try:
        claim = prepare(entry.post, evidence.train, False, evidence.seed)
    except (IncompatibleError, DataError) as error:
        return str(error).replace("pass vouch=True", "pass `certificates=`, made with `vouch=True`")
    if bounds.kl_bound(0.0, claim.kl, len(claim.rows), 1 - _CONFIDENCE) > _HOPELESS:
        return (
            f"Its KL of {claim.kl:,.0f} nats on {len(claim.rows):,} rows puts any bound above "
            f"{_HOPELESS}. A prior learned on other rows, with `as_prior`, brings the KL down."
        )
    return complete(entry.post, claim, _CONFIDENCE, tried, _NUM_SAMPLES, evidence.seed)


def _cells(certificate: Certificate) -> list[object]:
    return [
        Cell(number(round_up(certificate.bound), 4), "bad" * (certificate.bound > _HOPELESS)),
        f"{100 * certificate.confidence:g}%",
        number(certificate.num_data, 0),
        number(certificate.sampled_error, 4),
        number(certificate.empirical_error, 4),
        number(certificate.kl, 1),
        number(certificate.penalty, 1),
    ]

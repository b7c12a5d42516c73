from fedsift.auditing import judge


def test_the_noise_models_give_the_same_audit_a_few_at_a_time(audit, flipped, by_row, monkeypatch):
    table, _ = flipped
    together = audit(table, label="label", site="site")
    monkeypatch.setattr(judge, "_PAIRS_AT_ONCE", 4 * 3**2)
    apart = audit(table, label="label", site="site")
    assert apart["exchanges"] > together["exchanges"]
    assert apart["model_sha256"] == together["model_sha256"]
    assert by_row(apart).equals(by_row(together))

"""The pooled audit that people write: five-fold gradient boosting, and perhaps cleanlab on it."""

import sys

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_predict


def main(path: str, label: str, *options: str) -> None:
    """Print a CSV file's rows, most suspect first. The option "cleanlab" adds its flags."""
    table = pd.read_csv(path)
    labels = pd.factorize(table.pop(label))[0]
    table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
    trees = HistGradientBoostingClassifier(random_state=0)
    probabilities = cross_val_predict(trees, table, labels, cv=5, method="predict_proba")
    table["suspicion"] = 1 - probabilities[range(len(labels)), labels]
    if "cleanlab" in options:
        from cleanlab.filter import find_label_issues

        table["flagged"] = find_label_issues(labels, probabilities, n_jobs=1)
    table.sort_values("suspicion", ascending=False).to_csv(sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])

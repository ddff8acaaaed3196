"""Checking queries with promtool. Samples are a minute apart, and it is minute 20."""

import pytest
import yaml

from tests.dashboards.support import promtool, queries


@pytest.fixture
def expect(tmp_path):
    """Checks queries. One is a panel's name or an expression; its result is None, a number, or numbers by labels."""

    def check(series, results, **chosen):
        tests = []
        for query, result in results.items():
            [expression] = [query] if "(" in query else queries(query, **chosen).values()
            samples = result if isinstance(result, dict) else {} if result is None else {"": result}
            samples = [{"labels": f"{{{labels}}}", "value": value} for labels, value in samples.items()]
            tests.append({"expr": f"round({expression}, 0.001)", "eval_time": "20m", "exp_samples": samples})
        inputs = [{"series": name, "values": values} for name, values in series.items()]
        case = {"interval": "1m", "input_series": inputs, "promql_expr_test": tests}
        (tmp_path / "case.yml").write_text(yaml.safe_dump({"tests": [case]}))
        promtool("test", "rules", tmp_path / "case.yml")

    return check

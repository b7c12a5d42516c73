"""Keep the services' calls to each other away from any proxy that the environment names."""

from collections.abc import Iterable, Mapping


def proxy_exceptions(hosts: Iterable[str], environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that exempt some hosts from any proxy, beside those exempt already."""
    names = ("no_proxy", "NO_PROXY")  # Libraries differ in which of the two they prefer.
    exempt = [host.strip() for name in names for host in environment.get(name, "").split(",")]
    if "*" in exempt:  # It stands for all hosts only if it stands alone.
        return dict.fromkeys(names, "*")
    distinct_hosts = dict.fromkeys(filter(None, [*exempt, *hosts]))
    return dict.fromkeys(names, ",".join(distinct_hosts))

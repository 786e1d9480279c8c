"""All cases, in the order in which they run."""

from updates import checkpoint_cases, fault_cases, forecast_cases, interval_cases, loop_cases, rule_cases, trap_cases

_MODULES = rule_cases, trap_cases, loop_cases, checkpoint_cases, interval_cases, forecast_cases, fault_cases
CASES = {name: case for module in _MODULES for name, case in module.cases.items()}

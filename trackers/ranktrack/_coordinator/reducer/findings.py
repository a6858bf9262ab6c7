"""The old name of `ValueWatch`, until the reducer imports it from `_diagnosis`."""

from ranktrack._diagnosis.rules.values import ValueWatch

NamedValues = ValueWatch

"""TEMPORARY."""

from continuo.entrypoints.hosting.admission import AdmissionControl

Gate = AdmissionControl

"""From a fault to a finding: name its cause, cut its input down, and put it into words."""

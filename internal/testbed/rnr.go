package testbed

import "github.com/verbline/verbline/internal/rnr"

// Every test that can reach a real device imports this package, and so do its child processes.
func init() { rnr.NoRetries.Store(true) }

// Package rnr lets tests switch off the retries of a send that finds no receive, since a
// retry would hide a fault in the credits.
package rnr

import "sync/atomic"

// NoRetries gives the process's later queue pairs an rnr_retry of 0.
var NoRetries atomic.Bool

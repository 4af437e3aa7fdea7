// Package failover tests the promise that a link which breaks in mid-stream loses
// and repeats nothing. The connection carries on over TCP, says why, and returns to
// RDMA after the repair. Under RequireRDMA it fails instead.
//
// Most of the tests run in virtual time, where nothing may spin. Those named
// WhilePolling repeat the faults in real time.
package failover

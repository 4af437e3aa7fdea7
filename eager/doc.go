// Package eager decides when a frame may be sent into the receive slots of a
// queue pair, and what it must tell the peer.
//
// It is a pair of state machines with no I/O, goroutine or clock. Both are
// plain comparable values, so a test can copy them and try every interleaving.
//
//   - [Credits] protects posted receives: no send finds no receive. It lasts as
//     long as one queue pair.
//   - [Window] is the byte window. It protects the receiver's ordinary memory,
//     and tracks what has been acknowledged. It lasts as long as the stream,
//     whatever link carries it.
//
// The caller records what happened, then calls [Next] until it answers [Nothing].
// Every frame, of whatever kind, carries the results of [Credits.Spend] and
// [Window.Report], which the other side passes to [Credits.Arrived] and
// [Window.Reported].
//
// The package is for those who build a transport of their own on package rdma, or
// who study or model verbline's flow control. A service imports conn instead.
package eager

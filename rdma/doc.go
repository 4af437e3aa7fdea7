// Package rdma is the core of verbline as Go types: devices, registered memory
// within one budget, RC queue pairs and their connection.
//
// It is for programs that run a protocol of their own on queue pairs, such as a
// benchmark or a diagnostic tool. A service imports conn instead, and needs this
// package only to tell errors apart, such as [ErrNoDevice] and [MemoryError].
//
// Start from [System], the [Host] that stands for this machine. [Host.Resolve]
// and [Host.Listen] lead to a [QueuePair] by way of rdma_cm, and
// [Host.QueuePairAt] without it. A queue pair gives out pooled buffers with
// [QueuePair.Borrow], and memory for its peer to write with [QueuePair.Expose].
// The package never registers Go's heap for itself; [Host.Adopt] says what happens
// to Go memory that a caller supplies.
//
// A Host opens devices and pins memory on demand, and lets go of both within a
// few seconds of their last use. Without cgo, without the RDMA libraries or off
// Linux, the package builds and its calls fail with [ErrNoLibrary].
package rdma

// Package simdev is a simulated RDMA stack for tests and benchmarks. It
// enforces the rules that hardware enforces and software devices do not.
//
// Make a [Fabric], and on it a [Host] for each process: a Host is a
// [verbs.Driver], with a device for each [Profile] it was given. Misuse fails
// as it would on hardware, and is also listed by [Fabric.Violations]. A test
// should end by checking that the list is empty and that [Host.Live] is zero.
//
// Errors are bare [syscall.Errno] values. Nothing here touches a network. Calls
// block only on condition variables and timers, so a fabric that is made inside
// a [testing/synctest] bubble runs in virtual time.
//
// One lock guards a whole fabric. The race detector therefore takes any two
// driver calls as ordered, and overlaps that the interfaces forbid are reported
// as violations instead.
package simdev

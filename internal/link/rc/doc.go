// Package rc is the link on a reliably connected queue pair. It has all that ends
// with one: credits, receive slots, staging, the peer's keys, and iWARP's quirks.
//
// A [Link] drives the state machines of packages eager and rendezvous:
//
//   - transmit.go turns the stream's bytes into frames, and sendqueue.go gathers
//     them into one call to the device. frames.go and chunks.go hold their pinned memory.
//   - process.go takes in completions, and receives.go keeps slots posted.
//   - loans.go lends the peer staging, and recalls memory that lies idle.
//   - memory.go and transfers.go are [link.RemoteMemory], and registrar.go registers
//     the application's memory for them.
//   - teardown.go gives everything back, in the order that a device requires.
package rc

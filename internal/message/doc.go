// Package message turns a stream into messages. The stream is then a run of items,
// so messages need nothing more to cross a failover.
//
// Nothing here waits. A call of the application's is a series of steps, and the
// engine blocks between them:
//
//   - The [Writer] appends items, for this package and for package rma.
//   - The [Parser] is the stream's consumer. It takes items in as they arrive, and
//     passes those of one-sided operations on.
//   - The [Sender] begins one message at a time, and its [Offers] keep the bodies that
//     wait for a place.
//   - The [Receiver] holds the messages that have not been received.
//
// Only messages wait for the application, under a quota of their own, so one-sided
// operations pass messages that nobody receives.
//
// A body that goes from one registered buffer into another is still part of the
// stream. The sender offers it, the receiver names a place, the link writes there,
// and a frame says how many of the stream's bytes that was. After a failover the
// rest comes as payload, and is copied to the same place.
package message

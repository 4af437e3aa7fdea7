package eager

import "fmt"

// A Report is what every frame says about the stream.
type Report struct {
	Ack     uint64 // Ack is the number of bytes that the frame's sender has received.
	Limit   uint64 // Limit is the offset up to which the frame's receiver may write.
	AckNow  bool   // AckNow asks for an acknowledgement without delay.
	Blocked bool   // Blocked says that the frame's sender has used up the byte window.
}

// A Window is the byte window of one stream: its flow control, in both directions.
//
// Outbound, acked ≤ sent ≤ written, and sent ≤ limit. Inbound, read ≤ received ≤ the
// limit last reported.
type Window struct {
	acked, sent, written, limit uint64
	askAt                       uint64 // We ask for an acknowledgement once sent reaches this offset.
	asked                       uint64 // We last asked for one at this offset.

	read, received     uint64
	size               uint64
	step               uint64 // A report is due for this many bytes.
	toldAck, toldLimit uint64 // The last report that was sent had these.
	ackBy              uint64 // A report is due while toldAck is below this.
}

// NewWindow returns a stream's state at offset 0, given the size of this side's
// byte window and of the peer's.
func NewWindow(size, peerSize int) Window {
	return Window{size: uint64(size), step: reportStep(uint64(size)), toldLimit: uint64(size), limit: uint64(peerSize)}
}

// Written returns the offset up to which the application has written.
func (w *Window) Written() uint64 { return w.written }

// Sent returns the offset up to which bytes have been given to a link.
func (w *Window) Sent() uint64 { return w.sent }

// Acked returns the offset up to which the peer's library holds the bytes.
func (w *Window) Acked() uint64 { return w.acked }

// Limit returns the offset up to which the application may write.
func (w *Window) Limit() uint64 { return w.limit }

// Received returns the offset up to which bytes have arrived.
func (w *Window) Received() uint64 { return w.received }

// Unread returns how many bytes have arrived and not been read.
func (w *Window) Unread() int { return int(w.received - w.read) }

// Unsent returns how many bytes have been written, and may be sent now.
func (w *Window) Unsent() int { return int(min(w.written, w.limit) - w.sent) }

// Size returns the most unread bytes that this side will hold.
func (w *Window) Size() int { return int(w.size) }

// Write records n bytes from the application. Those past Limit wait for it to move.
func (w *Window) Write(n int) { w.written += uint64(n) }

// Send records that n more bytes were given to a link.
func (w *Window) Send(n int) { w.sent += uint64(n) }

// Receive records the arrival of n bytes. An error means that the peer broke
// the rules.
func (w *Window) Receive(n int) error {
	if room := w.toldLimit - w.received; uint64(n) > room {
		return &boundError{"%d bytes with room for %d in the window", uint64(n), room}
	}
	w.received += uint64(n)
	return nil
}

// Read records that the application took n bytes.
func (w *Window) Read(n int) { w.read += uint64(n) }

// Grow widens this side's byte window by n bytes.
func (w *Window) Grow(n int) {
	w.size += uint64(n)
	w.step = reportStep(w.size)
}

func reportStep(size uint64) uint64 { return min(max(size/4, 1), 1<<20) }

// AskAck asks the peer to acknowledge all that has been written, as soon as it
// has it.
func (w *Window) AskAck() { w.askAt = w.written }

// AckUpTo makes a report due until one has acknowledged offset, which must not
// be past Received.
func (w *Window) AckUpTo(offset uint64) { w.ackBy = max(w.ackBy, offset) }

// ReportDue says whether a report is worth a frame of its own. A quarter of the
// byte window keeps such frames rare, and leaves the sender three quarters to go on
// with. It counts as at most 1 MiB, since the sender keeps what is unacknowledged.
// Only payload makes an acknowledgement due, so one never prompts another.
func (w *Window) ReportDue() bool {
	return w.received-w.toldAck >= w.step || w.read+w.size-w.toldLimit >= w.step ||
		w.toldAck < w.ackBy || w.asking()
}

func (w *Window) asking() bool {
	return w.askAt > w.asked && w.askAt > w.acked && w.sent >= w.askAt
}

// Report returns the report for an outgoing frame, whose payload has already
// been passed to Send.
func (w *Window) Report() Report {
	w.toldAck, w.toldLimit = w.received, w.read+w.size
	r := Report{Ack: w.toldAck, Limit: w.toldLimit, AckNow: w.asking(), Blocked: w.sent == w.limit}
	if r.AckNow {
		w.asked = w.sent
	}
	return r
}

// Reported takes in the report of an incoming frame, whose payload has already
// been passed to Receive. Reports may come out of order, over different links.
// An error means that the peer broke the rules.
func (w *Window) Reported(r Report) error {
	if r.Ack > w.sent {
		return &boundError{"an acknowledgement of %d bytes when %d were sent", r.Ack, w.sent}
	}
	w.acked = max(w.acked, r.Ack)
	w.limit = max(w.limit, r.Limit)
	if r.AckNow {
		w.ackBy = w.received
	}
	return nil
}

// Rewind prepares to resend from offset, which is what the peer says it had
// received when a link ended. An error means that it cannot be true.
func (w *Window) Rewind(offset uint64) error {
	if offset < w.acked || offset > w.sent {
		return fmt.Errorf("a restart at offset %d, outside %d to %d", offset, w.acked, w.sent)
	}
	w.acked, w.sent, w.asked = offset, offset, 0
	return nil
}

// A boundError is a count beyond its bound. Unlike fmt.Errorf, it leaves the checks
// that every frame passes cheap enough to inline.
type boundError struct {
	format       string
	count, bound uint64
}

func (b *boundError) Error() string { return fmt.Sprintf(b.format, b.count, b.bound) }

package message

import (
	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

const (
	// ByteWindow is the byte window of a stream of items. It guards no memory, as items
	// are taken in as they come, and only paces acknowledgements.
	ByteWindow = 2 * stream.MaxWindow

	// quota bounds the messages that have arrived and not been received. Each costs
	// its bytes and fixedCost, so that empty ones are bounded too.
	quota     = 512 << 10
	fixedCost = 64
)

// A Device can write a body straight into the peer's buffer. It is the part of
// link.RemoteMemory that messages use, and is described there.
type Device interface {
	Keys() *buffer.Keys
	Register(part buffer.Part) error
	CanOpen() bool
	OpenForMessage(part buffer.Part, size int) (*buffer.Key, error)
}

// A Config is what a connection's messages depend on.
type Config struct {
	Pool       *buffer.Pool
	MaxMessage int // This is the longest body that may arrive.
	EagerLimit int

	// QueuesOffers says that both ends have [wire.QueuedOffers].
	QueuesOffers bool
}

// A Conn is both directions of one connection's messages.
type Conn struct {
	Sender   Sender
	Receiver Receiver
	Parser   Parser
	shared
}

// shared is what the parts of a Conn have in common.
type shared struct {
	Config
	Writer Writer

	// Copied counts the bytes of bodies that this side's processor has copied.
	Copied int64

	stream *stream.Stream
	due    *due.Set
	device Device // It is nil unless the active link has one.
	epoch  uint16
}

// New makes a Conn the consumer of s. Its parser's Operations must be set before
// anything arrives.
func New(s *stream.Stream, work *due.Set, cfg Config) *Conn {
	c := &Conn{shared: shared{Config: cfg, Writer: Writer{s}, stream: s, due: work}}
	c.Sender.conn, c.Receiver.conn = &c.shared, &c.shared
	c.Sender.receiver = &c.Receiver
	c.Sender.Offers.sender, c.Receiver.places.receiver = &c.Sender, &c.Receiver
	c.Parser = Parser{stream: s, sender: &c.Sender, receiver: &c.Receiver}
	s.Consumer = &c.Parser
	return c
}

// SetDevice names the device of the link with the given epoch, or nil when that link stops.
func (c *Conn) SetDevice(device Device, epoch uint16) { c.device, c.epoch = device, epoch }

// keys returns the keys that the peer holds on the active link, or nil.
func (c *shared) keys() *buffer.Keys {
	if c.device == nil {
		return nil
	}
	return c.device.Keys()
}

// placeIn returns the place that an answer names, and whether the device can write there.
// A place dies with its link.
func (c *shared) placeIn(answer *wire.Item) (_ buffer.Remote, ok bool) {
	place := buffer.Remote{Addr: answer.Args[1], Key: uint32(answer.Args[2])}
	return place, answer.Mode == wire.Taken && c.device != nil && answer.Aux == c.epoch
}

// A Writer appends items to a stream.
type Writer struct{ stream *stream.Stream }

// CanSend reports whether items can still be sent.
func (w *Writer) CanSend() bool { return w.stream.End.Appendable() }

// Closed reports whether this side's application has closed the connection.
func (w *Writer) Closed() bool { return w.stream.End.Closed() }

// Send appends a whole item of the library's own, unless the stream has ended.
func (w *Writer) Send(it wire.Item, payload []byte) {
	if w.CanSend() {
		it.Payload = len(payload)
		w.begin(it, false)
		w.stream.Out.Append(payload, false)
	}
}

// begin appends an item's head and arguments. Its payload must follow before the
// engine unlocks.
func (w *Writer) begin(it wire.Item, large bool) {
	var head [wire.ItemSize + 8*wire.MaxArgs]byte
	w.stream.Out.Append(it.Append(head[:0]), large)
}

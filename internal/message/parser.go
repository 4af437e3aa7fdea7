package message

import (
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

// maxUnacked is several times what a peer that keeps to its bounds can leave
// unacknowledged. One that asks for replies and never takes them gets no further.
const maxUnacked = 4 * stream.MaxWindow

// Operations takes the items that are not about messages. An error means that the
// peer broke the rules.
type Operations interface {
	ItemArrived(it *wire.Item, payload []byte) error
}

// A Parser finds the items in a stream that arrives in arbitrary pieces. The bytes
// of messages flow on as they come, and any other item is gathered first.
type Parser struct {
	Operations Operations

	// Volatile is set if the peer can change the bytes that are delivered. Every item is then
	// copied before it is looked at.
	Volatile bool

	stream   *stream.Stream
	sender   *Sender
	receiver *Receiver

	head     [wire.ItemSize]byte
	inHead   int // This many bytes of the next head have arrived.
	item     wire.Item
	left     int // This many bytes of the item have not.
	gathered *stream.Chunk
}

// Consume implements [stream.Consumer]. Bytes that break a rule never count as
// consumed, so they cannot pass for a clean end of the stream.
func (r *Parser) Consume(p []byte, _ bool) (left []byte) {
	for rest := p; len(rest) > 0; {
		var n int
		var err error
		if r.left == 0 {
			n, err = r.takeHead(rest)
		} else {
			n, err = r.takeContent(rest)
		}
		if err != nil {
			r.stream.ProtocolError(err)
			return nil
		}
		rest = rest[n:]
	}
	r.stream.Consumed(len(p))
	return nil
}

// ConsumePlaced implements [stream.Consumer].
func (r *Parser) ConsumePlaced(n int) error {
	arrived := r.receiver.placedArrived
	if r.inOffersBody() {
		arrived = r.receiver.places.placedArrived
	}
	if r.item.Tag != wire.Body || n == 0 || n > r.left || !arrived(n) {
		return fmt.Errorf("word of %d bytes in a place that was not given", n)
	}
	r.left -= n
	r.stream.Consumed(n)
	return nil
}

// Close implements [stream.Consumer].
func (r *Parser) Close() (unread bool) {
	r.sender.Offers.close()
	return r.receiver.close()
}

func (r *Parser) inOffersBody() bool { return r.item.Tag == wire.Body && r.item.Mode == wire.OfOffer }

func (r *Parser) takeHead(p []byte) (int, error) {
	n := wire.ItemSize
	if r.inHead == 0 && len(p) >= n {
		r.head = [wire.ItemSize]byte(p)
	} else {
		n = copy(r.head[r.inHead:], p)
		if r.inHead = (r.inHead + n) % wire.ItemSize; r.inHead > 0 {
			return n, nil
		}
	}
	if err := r.item.Parse(r.head[:]); err != nil {
		return n, err
	}
	r.left = r.item.ArgsSize() + r.item.Payload
	switch {
	case r.item.Tag == wire.Whole:
		if end := n + r.left; end <= len(p) && r.receiver.hand(int(r.item.Aux), p[n:end]) {
			r.left = 0
			return end, nil
		}
		return n, r.receiver.wholeBegan(int(r.item.Aux), r.left)
	case r.inOffersBody():
		return n, r.receiver.places.bodyBegan(r.left)
	case r.item.Tag == wire.Body:
		return n, r.receiver.bodyBegan(r.left)
	case r.left == 0:
		return n, r.itemArrived(nil)
	}
	return n, nil
}

func (r *Parser) takeContent(p []byte) (n int, err error) {
	piece := p[:min(len(p), r.left)]
	r.left -= len(piece)
	switch {
	case r.inOffersBody():
		r.receiver.places.bytesArrived(piece)
	case r.item.Tag == wire.Whole || r.item.Tag == wire.Body:
		r.receiver.bytesArrived(piece)
	case r.left == 0 && r.gathered == nil && !r.Volatile:
		err = r.itemArrived(piece)
	default:
		err = r.gather(piece)
	}
	return len(piece), err
}

func (r *Parser) gather(piece []byte) error {
	if r.gathered == nil {
		r.gathered = stream.NewChunk(len(piece) + r.left)
	}
	r.gathered.Fill(piece)
	if r.left > 0 {
		return nil
	}
	err := r.itemArrived(r.gathered.Data)
	r.gathered.Release()
	r.gathered = nil
	return err
}

// itemArrived takes in all that follows an item's head.
func (r *Parser) itemArrived(content []byte) error {
	if r.stream.Out.UnackedCopies() > maxUnacked {
		return errors.New("requests, and takes no replies")
	}
	it := &r.item
	payload := it.ParseArgs(content)
	switch it.Tag {
	case wire.Begin:
		return r.receiver.beginArrived(it, payload)
	case wire.Abort:
		return r.receiver.abortArrived()
	case wire.Settle:
		return r.receiver.places.settleArrived(it)
	case wire.End:
		return r.receiver.endArrived()
	case wire.Room:
		return r.sender.roomArrived(it.Args[0])
	case wire.Place:
		r.sender.placeArrived(it)
		return nil
	}
	return r.Operations.ItemArrived(it, payload)
}

package handshake

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/wire"
)

const (
	// lastLook is the least time that a wait is given, so that it finds what has arrived.
	lastLook = time.Millisecond

	// waitPerByte is how long the rest of a word is awaited, for each byte of it that
	// has come. Those bytes may be all that a plain peer sends, but each makes that
	// less likely.
	waitPerByte = 250 * time.Millisecond

	// screenRead is how much Screen takes where it cannot peek, so that a plain peer's
	// first write stays in one piece.
	screenRead = 4 << 10
)

var errPartOfWord = errors.New("only a part of the word has come")

// An Opening is the first bytes of a peer that may or may not speak verbline. It
// leaves them in the socket where it can peek. A call that times out loses nothing,
// and may be made again.
//
// It owns the socket's read deadline. Only SetDeadline and Begun may overlap other calls.
type Opening struct {
	// Taken holds the bytes that have left the socket, and were not part of a line.
	Taken []byte

	conn    net.Conn
	peeked  int       // This many bytes have been seen, and are still in the socket.
	firstAt time.Time // It is when the first byte was seen.
	begun   atomic.Bool

	mu       sync.Mutex
	deadline time.Time // SetDeadline sets it.
	limit    time.Time // It ends the current wait.
}

// NewOpening returns the opening of conn, from which taken has been read.
func NewOpening(conn net.Conn, taken []byte) *Opening {
	o := &Opening{conn: conn, Taken: taken}
	if len(taken) > 0 {
		o.begin()
	}
	return o
}

func (o *Opening) begin() {
	if !o.begun.Load() {
		o.firstAt = time.Now()
		o.begun.Store(true)
	}
}

// Begun reports whether the peer is known to have sent anything, an end included. It
// never waits.
func (o *Opening) Begun() bool {
	ready, _ := readable(o.conn)
	return ready || o.begun.Load()
}

// SetDeadline sets a read deadline that holds beside the limit of each call.
func (o *Opening) SetDeadline(t time.Time) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.deadline = t
	return o.applyDeadline()
}

func (o *Opening) setLimit(t time.Time) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.limit = t
	_ = o.applyDeadline() // On a closed socket the read fails too.
}

func (o *Opening) applyDeadline() error {
	if o.limit.IsZero() || !o.deadline.IsZero() && o.deadline.Before(o.limit) {
		return o.conn.SetReadDeadline(o.deadline)
	}
	return o.conn.SetReadDeadline(o.limit)
}

func (o *Opening) pastDeadline() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return !o.deadline.IsZero() && !time.Now().Before(o.deadline)
}

// Greeting waits until it can tell whether the peer starts with word. If not, the
// error is [wire.ErrNotVerbline] or [io.EOF]. It finds what has arrived even if limit
// has passed.
func (o *Opening) Greeting(word string, limit time.Time) error {
	return o.until(limit, func() error {
		for {
			err := o.look(word, len(word))
			if !errors.Is(err, errPartOfWord) {
				return err
			}
		}
	})
}

// HasSeen reports whether word is known to have arrived.
func (o *Opening) HasSeen(word string) bool { return o.peeked == len(word) }

// RulesOut reports whether what has arrived already shows that the peer does not start
// with word. It never waits.
func (o *Opening) RulesOut(word string) (bool, error) {
	if ready, _ := readable(o.conn); !ready {
		return false, nil
	}
	switch err := o.look(word, len(word)); {
	case errors.Is(err, wire.ErrNotVerbline), errors.Is(err, io.EOF):
		return true, nil
	case errors.Is(err, errPartOfWord):
		return false, nil
	default:
		return false, err
	}
}

// Screen waits for the peer's first bytes, and reports whether they are word. Unlike
// Greeting, it says no when a part of word is followed by silence or by the end.
func (o *Opening) Screen(word string) (bool, error) {
	for {
		var limit time.Time
		seen := o.peeked + len(o.Taken)
		if seen > 0 {
			limit = o.firstAt.Add(time.Duration(min(seen, len(wire.DiallerWord))) * waitPerByte)
		}
		err := o.until(limit, func() error { return o.look(word, screenRead) })
		switch {
		case errors.Is(err, errPartOfWord):
		case errors.Is(err, wire.ErrNotVerbline), errors.Is(err, io.EOF),
			seen > 0 && errors.Is(err, os.ErrDeadlineExceeded) && !o.pastDeadline() && !time.Now().Before(limit):
			return false, nil
		default:
			return err == nil, err
		}
	}
}

// look waits for more bytes, and compares all so far with word. Where it cannot peek,
// it takes up to most of them in all.
func (o *Opening) look(word string, most int) error {
	if len(o.Taken) == 0 {
		seen, err := peek(o.conn, len(word), func(seen string) bool { return len(seen) > o.peeked || seen == word })
		if err == nil {
			o.begin()
			o.peeked = len(seen)
			return compare(seen, word)
		}
		if !errors.Is(err, errNoPeek) {
			return err
		}
	}
	if err := compare(string(o.Taken), word); !errors.Is(err, errPartOfWord) {
		return err
	}
	more := make([]byte, most-len(o.Taken))
	n, err := o.conn.Read(more)
	if n == 0 && err != nil {
		return err
	}
	o.begin()
	o.Taken = append(o.Taken, more[:n]...)
	return compare(string(o.Taken), word)
}

func compare(seen, word string) error {
	switch {
	case strings.HasPrefix(seen, word):
		return nil
	case strings.HasPrefix(word, seen):
		return errPartOfWord
	}
	return wire.ErrNotVerbline
}

// Hello reads the dialler's first line, once its word has been found. A zero limit
// is none.
func (o *Opening) Hello(limit time.Time) (*wire.Hello, error) {
	o.peeked = 0
	var line *wire.Line
	err := o.until(limit, func() (err error) {
		earlier := bytes.NewReader(o.Taken)
		var fresh bytes.Buffer
		line, err = wire.ReadLine(io.MultiReader(earlier, io.TeeReader(o.conn, &fresh)), wire.DiallerWord)
		if err != nil {
			o.Taken = append(o.Taken, fresh.Bytes()...)
			return err
		}
		o.Taken = o.Taken[len(o.Taken)-earlier.Len():]
		return nil
	})
	switch {
	case err != nil:
		return nil, err
	case line.Hello == nil:
		return nil, errOutOfTurn
	}
	return line.Hello, nil
}

// until runs read under a limit, if that is not zero. When this process is paused or
// busy, the limit can pass although the bytes have arrived, so it looks again.
func (o *Opening) until(limit time.Time, read func() error) error {
	if limit.IsZero() {
		return read()
	}
	defer o.setLimit(time.Time{})
	for lookedAgain := false; ; {
		o.setLimit(time.Now().Add(max(time.Until(limit)-lastLook, lastLook)))
		err := read()
		if !errors.Is(err, os.ErrDeadlineExceeded) || o.pastDeadline() {
			return err
		}
		ready, known := readable(o.conn)
		switch {
		case ready && o.peeked == 0:
		case lookedAgain || known && !ready && !time.Now().Before(limit):
			return err
		default:
			lookedAgain = true
		}
	}
}

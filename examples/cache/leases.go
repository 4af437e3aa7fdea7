package main

import "fmt"

// maxLeases bounds what the server remembers for one client.
const maxLeases = 1024

type lease struct {
	value   *value
	writing bool
}

// leases are those of one client.
type leases struct {
	directory *directory
	byNumber  map[int]lease
	last      int
}

// answer returns a refusal, or another error if the client has broken the protocol.
func (l *leases) answer(req request) (reply, error) {
	var v *value
	var err error
	switch {
	case req.Action == finish:
		return reply{}, l.finish(req.Lease)
	case len(req.Key) > maxKey:
		err = errLongKey
	case len(l.byNumber) == maxLeases:
		err = errBusy
	case req.Action == open:
		v, err = l.directory.open(string(req.Key))
	case req.Action == reserve && req.Size >= 0:
		v, err = l.directory.reserve(string(req.Key), req.Size)
	default:
		err = fmt.Errorf("%q of %d bytes is not a request", req.Action, req.Size)
	}
	if err != nil {
		return reply{}, err
	}
	l.last++
	l.byNumber[l.last] = lease{v, req.Action == reserve}
	return reply{Lease: l.last, Size: v.size, Blocks: v.blocks}, nil
}

func (l *leases) finish(number int) error {
	held, found := l.byNumber[number]
	if !found {
		return fmt.Errorf("there is no lease %d to finish", number)
	}
	delete(l.byNumber, number)
	if held.writing {
		l.directory.publish(held.value)
	}
	l.directory.release(held.value)
	return nil
}

// abandon ends the leases of a client that has gone. What it was writing is never listed.
func (l *leases) abandon() {
	for _, held := range l.byNumber {
		l.directory.release(held.value)
	}
}

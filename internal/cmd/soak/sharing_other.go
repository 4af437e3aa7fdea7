//go:build !unix

package main

import (
	"context"
	"errors"
	"log"
)

func soakSharing(_ context.Context, _ options, _ *log.Logger, fail func(error)) {
	fail(errors.New("shared memory needs Linux"))
}

func actAsNeighbour() {}

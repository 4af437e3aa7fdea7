package conn

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// fabricSettings are what a subnet manager would say through rdma_cm, for InfiniBand without
// it. They belong to a cluster rather than to a program, so only the environment sets them.
type fabricSettings struct {
	serviceLevel uint8
	partition    uint16
}

func fabricFromEnv() (fabricSettings, error) {
	var f fabricSettings
	err := errors.Join(
		fromEnv("VERBLINE_SERVICE_LEVEL", &f.serviceLevel, parseServiceLevel),
		fromEnv("VERBLINE_PARTITION", &f.partition, parsePartition),
	)
	return f, err
}

func parseServiceLevel(text string) (uint8, error) {
	level, err := strconv.ParseUint(text, 10, 4)
	if err != nil {
		return 0, fmt.Errorf("%q is not a service level: use 0 to 15", text)
	}
	return uint8(level), nil
}

// parsePartition wants hexadecimal, since every tool shows keys so.
func parsePartition(text string) (uint16, error) {
	digits, hex := strings.CutPrefix(strings.ToLower(text), "0x")
	key, err := strconv.ParseUint(digits, 16, 16)
	if !hex || err != nil || key&0x7fff == 0 {
		return 0, fmt.Errorf("%q is not a partition key: use one from 0x0001 to 0x7fff, with or without the bit 0x8000", text)
	}
	return uint16(key), nil
}
